"""The outline of a region, and the pixels that it takes from a frame of any size."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flcs_shared.images.resize import Rgb

Point = tuple[float, float]
"""From the top left, in fractions of the frame's width and height."""


class Stencil(NamedTuple):
    """`inside` marks the region's pixels within frame[rows, columns]. It is empty if the region has none."""

    rows: slice
    columns: slice
    inside: NDArray[np.bool_]


@dataclass(frozen=True)
class Shape:
    """A polygon, a mask (a PNG that is white inside), or with neither the whole frame."""

    polygon: tuple[Point, ...] | None = None
    mask: bytes | None = field(default=None, repr=False)

    @property
    def mask_size(self) -> tuple[int, int] | None:
        return Image.open(io.BytesIO(self.mask)).size if self.mask else None

    def stencil(self, width: int, height: int) -> Stencil:
        """A pixel is inside if its centre is, so shapes that share an edge share no pixel."""
        return _stencils(width, height)(self)

    def cut(self, rgb: Rgb) -> Rgb:
        """The part of the frame within the shape's bounding box."""
        rows, columns, _ = self.stencil(rgb.shape[1], rgb.shape[0])
        return rgb[rows, columns]


@functools.lru_cache(8)
def _stencils(width: int, height: int) -> Callable[[Shape], Stencil]:
    """Kept for a few sizes only, as each photo in a folder may have its own."""
    return functools.lru_cache(4096)(lambda shape: _stencil(shape, width, height))


def _stencil(shape: Shape, width: int, height: int) -> Stencil:
    if shape.polygon:
        return _fill(np.array(shape.polygon) * (width, height))
    if shape.mask is None:
        return Stencil(slice(0, height), slice(0, width), np.broadcast_to(np.True_, (height, width)))
    image = Image.open(io.BytesIO(shape.mask)).resize((width, height), Image.Resampling.NEAREST)
    left, top, right, bottom = box = image.getbbox() or (0, 0, 0, 0)
    inside = np.asarray(image.crop(box).convert("L")).reshape(bottom - top, right - left) > 0
    return Stencil(slice(top, bottom), slice(left, right), inside)


def _fill(corners: NDArray[np.float64]) -> Stencil:
    """Even-odd filling. Pillow and OpenCV also paint the outline, which would count a grid's lines twice."""
    corners = corners.round(6) - 0.5
    (left, top), (right, bottom) = (np.ceil(end).astype(int) for end in (corners.min(0), corners.max(0)))
    crossings = np.zeros((bottom - top, right - left + 1), np.bool_)
    for edge in zip(corners.tolist(), np.roll(corners, 1, 0).tolist(), strict=True):
        (x0, y0), (x1, y1) = sorted(edge, key=lambda point: point[1])
        if (rows := np.arange(np.ceil(y0), np.ceil(y1))).size:
            columns = np.clip(np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)), left, right)
            crossings[rows.astype(int) - top, columns.astype(int) - left] ^= True
    inside = np.logical_xor.accumulate(crossings[:, :-1], axis=1)
    return Stencil(slice(int(top), int(bottom)), slice(int(left), int(right)), inside)
