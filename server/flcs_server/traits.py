"""What plant scientists measure in a frame."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from flcs_shared.images import Rgb


class Chromatic(NamedTuple):
    """PhenoCam's chromatic coordinates: a channel's mean over the sum of the three channels' means."""

    gcc: float
    rcc: float


def chromatic(rgb: Rgb) -> Chromatic:
    """GCC and RCC of the frame. Pure black has no colour and counts as grey, a third each."""
    red, green, blue, _ = np.asarray(cv2.sumElems(rgb)).tolist()
    total = red + green + blue
    return Chromatic(green / total, red / total) if total else Chromatic(1 / 3, 1 / 3)


def canopy_mask(rgb: Rgb) -> NDArray[np.bool_]:
    """Canopeo's plant pixels, (H, W): R/G < 0.95, B/G < 0.95 and 2G - R - B > 20."""
    red, green, blue = (rgb[..., channel].astype(np.int16) for channel in range(3))
    mask: NDArray[np.bool_] = (20 * np.maximum(red, blue) < 19 * green) & (2 * green - red - blue > 20)
    return mask


def canopy_cover(rgb: Rgb) -> float:
    """The share of the frame that is plant, 0..1."""
    mask = canopy_mask(rgb)
    return int(np.count_nonzero(mask)) / mask.size
