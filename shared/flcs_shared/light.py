"""A frame's change of light: a 3x3 colour map and an offset, as twelve small integers."""

import numpy as np

from flcs_shared.layout import LIMIT, ROW_OF, Floats, Ints, Shorts

GAIN_UNIT = 64  # the map is identity + integers / GAIN_UNIT
OFFSET_UNIT = 8
MAX_LIGHT = 255
LIGHT_CLASSES = np.full((1, 12), 44, np.uint8)

_SHARED = np.stack([rows[:8, :8].ravel() for rows in ROW_OF])  # [plane, frequency] -> row


def relight(y: Shorts, light: Ints) -> Floats:
    """Measurements [row, block] under the light [3, 4], in whole numbers."""
    gains = (np.eye(3) + light[:, :3] / GAIN_UNIT).astype(np.float32)
    out: Floats = y * gains[0, 0]
    out[_SHARED] = (gains @ y[_SHARED].reshape(3, -1).astype(np.float32)).reshape(*_SHARED.shape, -1)
    out[:3] += light[:, 3:].astype(np.float32) * OFFSET_UNIT
    return np.rint(out, out=out).clip(-LIMIT, LIMIT, out=out)
