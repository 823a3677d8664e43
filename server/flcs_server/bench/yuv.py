"""Full-range BT.601 conversion in floating point. A coarser one would cost the video codecs quality."""

from collections.abc import Sequence
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from flcs_model.metrics import LUMA
from flcs_shared.images import Rgb, Size

Plane: TypeAlias = NDArray[np.uint8]

_RED, _, _BLUE = np.eye(3)
_MATRIX = np.stack([LUMA, (_BLUE - LUMA) / (2 - 2 * LUMA[2]), (_RED - LUMA) / (2 - 2 * LUMA[0])])
_OFFSET = np.array([0.0, 128.0, 128.0])
_TO_YUV = np.column_stack([_MATRIX, _OFFSET])
_TO_RGB = np.column_stack([np.linalg.inv(_MATRIX), -np.linalg.inv(_MATRIX) @ _OFFSET])


def to_planes(rgb: Rgb, *, subsample: bool) -> list[Plane]:
    """Y, Cb and Cr, padded to even sides. Subsampled chroma is the mean of 2x2 pixels."""
    even = np.pad(rgb, ((0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)), mode="edge")
    luma, *chroma = cv2.split(cv2.transform(even.astype(np.float32), _TO_YUV))
    if subsample:
        chroma = [cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in chroma]
    return [_round(plane) for plane in (luma, *chroma)]


def to_rgb(planes: Sequence[Plane], size: Size) -> Rgb:
    """The inverse of `to_planes`, with cubic chroma upsampling."""
    height, width = planes[0].shape
    full = [cv2.resize(p.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC) for p in planes]
    return _round(cv2.transform(cv2.merge(full), _TO_RGB)[: size[1], : size[0]])


def _round(values: cv2.typing.MatLike) -> NDArray[np.uint8]:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)
