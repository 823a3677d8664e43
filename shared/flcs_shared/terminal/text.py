"""Sizes, ages, durations and aligned columns, as text for people."""

import time
from collections.abc import Sequence

DAY_S = 86_400


def amount(count: float) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("KB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def age(timestamp: float | None) -> str:
    if timestamp is None:
        return "never"
    seconds = time.time() - timestamp
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if abs(seconds) >= 2 * size), ("s", 1))
    return f"{abs(seconds) / size:.0f} {unit} {'ago' if seconds > -1 else 'ahead'}"


def duration(seconds: float) -> str:
    units = (("days", DAY_S), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:.0f} {unit}"


def layout(rows: Sequence[Sequence[str]]) -> str:
    """Columns aligned right, but for the first."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        [
            row[0].ljust(widths[0]),
            *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)),
        ]
        for row in rows
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)
