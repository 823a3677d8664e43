"""Sizes and times in words, for the status commands."""

import time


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
