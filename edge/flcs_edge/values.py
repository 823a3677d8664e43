"""Readers for the values of settings. Each raises ValueError with what it expects in place of the value."""

import re
import shlex
from collections.abc import Callable
from datetime import time
from typing import Any

_BYTES = re.compile(r"(\d{1,15}(?:\.\d{1,2})?)\s?([kmg]?)b?")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_WINDOW = re.compile(r"([01]?\d|2[0-3]):([0-5]\d) ?[-\u2013] ?([01]?\d|2[0-3]):([0-5]\d)")


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text in quotes")
    return value.strip()


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def whole(low: int, high: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"a whole number from {low} to {high}, without quotes")
        return value

    return read


def number(low: float, high: float, unit: str = "") -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if type(value) not in (int, float) or not low <= value <= high:
            raise ValueError(f"a number{unit and f' of {unit}'} from {low} to {high}, without quotes")
        return float(value)

    return read


def byte_count(low: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        match = _BYTES.fullmatch(str(value).strip().lower())
        count = (
            round(float(match[1]) * _UNITS[match[2]]) if match and (match[2] or "." not in match[1]) else -1
        )
        if count < low:
            raise ValueError(f'a number of bytes, at least {low}, such as 18000, "18 KB" or "500 MB"')
        return count

    return read


def window(value: Any) -> tuple[time, time]:
    match = _WINDOW.fullmatch(str(value).strip())
    if match:
        start, end = time(int(match[1]), int(match[2])), time(int(match[3]), int(match[4]))
        if start != end:
            return start, end
    raise ValueError('two different local times, such as "06:00-20:00"')


def white_balance(value: Any) -> str | tuple[float, float]:
    match value:
        case "lock" | "auto":
            return str(value)
        case [int() | float() as red, int() | float() as blue] if 0 < red <= 32 and 0 < blue <= 32:
            return float(red), float(blue)
    raise ValueError('"lock", "auto", or red and blue gains above 0 such as [1.6, 1.8]')


def command(value: Any) -> tuple[str, ...]:
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        words = None
    if not (isinstance(words, list) and words and all(isinstance(w, str) and "\0" not in w for w in words)):
        raise ValueError('a program and its arguments with matching quotes, such as "lora-send {hex}"')
    return tuple(words)


def camera(value: Any) -> str:
    name = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,3}|/dev/[!-~]+|(rtsps?|https?)://[^\x00-\x20]+", name):
        raise ValueError("a number such as 0, a device under /dev, or an rtsp:// address")
    return name
