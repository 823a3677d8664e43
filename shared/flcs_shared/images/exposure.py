"""Whether a frame is dark, as the node and the server both judge it.

A frame's mean says more of its background than of its light, so the leaves have the last word.
"""

import numpy as np

from flcs_shared.images.resize import Rgb

LEAST_LEAF = 0.002
"""A smaller share of green may be a pilot light."""

_SAMPLES = 120
_LIT_LEAF = 55  # Leaves are under 35 at dusk, and mostly over 70 by day.


def sample(rgb: Rgb) -> Rgb:
    """Some of the pixels, and none from the top and bottom eighths, where cameras burn in their banners."""
    stride, margin = max(1, min(rgb.shape[:2]) // _SAMPLES), len(rgb) // 8
    return rgb[margin : len(rgb) - margin : stride, ::stride]


def leaf_level(rgb: Rgb) -> float:
    """The median green level of what is green, from 0 to 255. It is 0 if next to nothing is."""
    red, green, blue = sample(rgb).astype(np.int16).transpose(2, 0, 1)
    leaves = green[(green > np.maximum(red, blue) + 3) & (2 * green - red - blue > 20)]
    return float(np.median(leaves)) if leaves.size >= LEAST_LEAF * green.size else 0


def is_dark(rgb: Rgb, below: float) -> bool:
    """Whether the mean level, from 0 to 255, is under `below`, and no lit leaves stand out from it."""
    return bool(rgb[::4, ::4].mean() < below) and leaf_level(rgb) < max(_LIT_LEAF, 1.5 * below)
