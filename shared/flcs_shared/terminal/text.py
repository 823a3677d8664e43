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
    size, symbol, _ = _time_unit(abs(seconds))
    return f"{abs(seconds) / size:.0f} {symbol} {'ago' if seconds > -1 else 'ahead'}"


def duration(seconds: float) -> str:
    size, _, name = _time_unit(seconds)
    return f"{seconds / size:.0f} {name}"


def _time_unit(seconds: float) -> tuple[int, str, str]:
    """The largest unit that fits twice, as its seconds, symbol and name."""
    units = ((DAY_S, "d", "days"), (3600, "h", "hours"), (60, "min", "minutes"))
    return next((unit for unit in units if seconds >= 2 * unit[0]), (1, "s", "seconds"))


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
