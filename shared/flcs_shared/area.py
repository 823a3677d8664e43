"""Area resampling, as OpenCV's INTER_AREA does it, for nodes that have no OpenCV.

Pillow's BOX filter is no substitute. It gives each source pixel wholly to one output pixel, which at ratios
such as 1296 to 640 shifts and aliases detail, and every codec then needs more bytes for the same PSNR.
"""

import numpy as np
from numpy.typing import NDArray

_BAND_ROWS = 16  # few enough to stay in the cache, whatever the image's size


def area_resize(image: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    """Each output pixel is the mean of the (H, W, C) source over the exact area that it covers."""
    channels = image.shape[2]
    rows, row_weights = _taps(image.shape[0], height)
    columns, column_weights = _taps(image.shape[1], width)
    samples = (channels * columns[..., None] + np.arange(channels)).reshape(len(columns), -1)
    sample_weights = np.repeat(column_weights, channels, axis=1)
    out = np.empty((height, width * channels), np.uint8)
    for top in range(0, height, _BAND_ROWS):
        band = slice(top, top + _BAND_ROWS)
        wide = np.einsum("tr,trwc->rwc", row_weights[:, band], image[rows[:, band]].astype(np.float32))
        flat = wide.reshape(len(wide), -1)
        out[band] = np.rint(np.einsum("ts,rts->rs", sample_weights, flat.take(samples, axis=1)))
    return out.reshape(height, width, channels)


def _taps(source: int, target: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The source positions under each output position and their shares of it, both (taps, target)."""
    starts = np.arange(target, dtype=np.int64) * source  # in units of 1 / target of a source pixel
    first, last = starts // target, (starts + source - 1) // target
    positions = first + np.arange(int((last - first).max()) + 1)[:, None]
    overlap = np.minimum((positions + 1) * target, starts + source) - np.maximum(positions * target, starts)
    return np.minimum(positions, source - 1), (overlap.clip(0) / source).astype(np.float32)
