"""Checks a caller's arguments, so that a mistake gets its own message and not one from deep in the codec."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flcs_shared.errors import InputError

T = TypeVar("T")
AnyPath = str | os.PathLike[str]


def path_of(path: AnyPath | None) -> Path | None:
    if path is not None and not isinstance(path, str | os.PathLike):
        raise InputError(f"`path` must be a file's path, not {type(path).__name__}.", "path")
    return None if path is None else Path(path).expanduser()


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InputError(
            f"`{name}` must be a {kind.__name__}, not {type(value).__name__}. Use flcs.load_{name}(path).",
            name,
        )
    return value


def whole(name: str, value: object, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"`{name}` must be a whole number, {least} or more, not {value!r}.", name)
    return int(value)


def numbers(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`{name}` cannot be read as an array: {error}", name) from error
    if array.dtype.kind not in "iuf":
        raise InputError(
            f"`{name}` must be an array of real numbers, not {type(value).__name__} of {array.dtype}.", name
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"`{name}` holds NaN or infinity.", name)
    return array


def image(rgb: ArrayLike) -> NDArray[Any]:
    array = numbers("rgb", rgb)
    if array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(
            f"`rgb` must have the shape (height, width, 3), not {array.shape}. "
            'Pillow\'s image.convert("RGB") makes that of a grey or RGBA image.',
            "rgb",
        )
    return array
