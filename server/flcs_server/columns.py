"""Rows of text, aligned for a terminal."""

from collections.abc import Sequence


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
