"""Light and motion compensation: the last frame, relit and measured at shifted places.

A change of light is a 3x3 colour map and an offset, as twelve small integers. Motion vectors are [2, block],
down then across, in quarter pixels. This module also fixes the order and the contexts in which they are
coded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flcs_shared.codec.layout import (
    BANDS,
    BLOCK,
    LIMIT,
    OVERLAP,
    ROW_OF,
    Area,
    Floats,
    Grid,
    Ints,
    Shorts,
)
from flcs_shared.codec.transform import SCALE, Phi
from flcs_shared.errors import PacketError

GAIN_UNIT = 64  # the map is identity + integers / GAIN_UNIT
OFFSET_UNIT = 8
MAX_LIGHT = 255
LIGHT_CLASSES = np.full((1, 12), 44, np.uint8)

_SHARED = np.stack([rows[:8, :8].ravel() for rows in ROW_OF])  # [plane, frequency] -> row

MAX_SHIFT = 111
MARGIN = 40  # pixels: the longest shift, the overlap and the taps
_CHUNK = 128  # blocks whose patches fit in the cache together
FLAG_CONTEXTS = 3 * 5 * 4
VECTOR_CONTEXTS = 3 * 5

# Windowed-sinc taps over 128 for each eighth of a sample, starting two samples back.
_TAPS = np.array(
    [
        [0, 0, 128, 0, 0, 0],
        [3, -11, 125, 15, -5, 1],
        [4, -17, 114, 35, -10, 2],
        [5, -20, 98, 57, -15, 3],
        [4, -19, 79, 79, -19, 4],
        [3, -15, 57, 98, -20, 5],
        [2, -10, 35, 114, -17, 4],
        [1, -5, 15, 125, -11, 3],
    ]
)


def relight(y: Shorts | Floats, light: Ints) -> Floats:
    """Measurements [row, block] under the light [3, 4], in whole numbers."""
    gains = (np.eye(3) + light[:, :3] / GAIN_UNIT).astype(np.float32)
    out: Floats = y * gains[0, 0]
    out[_SHARED] = (gains @ y[_SHARED].reshape(3, -1).astype(np.float32)).reshape(*_SHARED.shape, -1)
    out[:3] += light[:, 3:].astype(np.float32) * OFFSET_UNIT
    return np.rint(out, out=out).clip(-LIMIT, LIMIT, out=out)


def shifted_bases(basis: Floats) -> Floats:
    """The basis at each eighth of a sample, in units of 1 / SCALE: [8, frequency, window + 5]."""
    bases = [[np.convolve(row, taps) for row in basis.astype(np.int64)] for taps in _TAPS]
    shifted: Floats = ((np.array(bases) + 64) // 128 / SCALE).astype(np.float32)
    return shifted


class Shifter:
    """Applies Phi to an earlier frame at shifted places."""

    def __init__(self, phi: Phi) -> None:
        self._phi = phi
        self._bases = (shifted_bases(phi.luma), shifted_bases(phi.chroma))

    def plane(self, y: Floats, plane: int, grid: Grid) -> Floats:
        """One of y's planes with a mirrored border of MARGIN pixels, or half as many chroma samples."""
        return np.pad(self._phi.synthesise(y, plane, grid), MARGIN // 2 if plane else MARGIN, "symmetric")

    def shift(self, y: Floats, luma: Callable[[], Floats], vectors: Ints, grid: Grid) -> None:
        """Measure the blocks that moved again, in place. `luma` gives `plane(y, 0, grid)`."""
        moved = np.flatnonzero(vectors.any(axis=0))
        if not len(moved):
            return
        out = np.empty((len(y), len(moved)), np.float32)
        corner = np.stack(np.divmod(moved, grid[1]))
        for plane, rows in enumerate(ROW_OF):
            bases = self._bases[plane > 0]
            side, width = bases.shape[1:]
            whole, eighths = np.divmod(vectors[:, moved] * side // 8, 8)
            top, left = corner * side + whole + (MARGIN - OVERLAP) * side // BLOCK - 2
            patches = sliding_window_view(self.plane(y, plane, grid) if plane else luma(), (width, width))
            transposed = bases.swapaxes(1, 2).copy()
            for start in range(0, len(moved), _CHUNK):
                part = slice(start, start + _CHUNK)
                half = bases[eighths[0, part]] @ patches[top[part], left[part]]
                blocks = np.rint(half, out=half) @ transposed[eighths[1, part]]
                out[rows.ravel(), part] = blocks.reshape(len(blocks), -1).T
        np.rint(out, out=out)
        for band in BANDS:  # a band at a time stays in the cache
            y[band.rows, moved] = out[band.rows]


@dataclass(frozen=True)
class Round:
    """One lattice of blocks whose vectors are about to be coded."""

    blocks: Ints
    expected: Ints  # [2, n]: a moving block's vector is coded as its difference from this
    flag_context: Ints  # [n]
    vector_context: Ints  # [2, n]


def walk_vectors(area: Area, activity: Shorts, before: Ints, code: Callable[[Round], Ints]) -> Ints:
    """Have `code` write or read each round's vectors. `before` holds the last frame's."""
    known = np.zeros((5, len(activity)), np.float32)  # moved, the vector, its squares
    history = np.where(before.any(axis=0), 3, np.searchsorted([1, 24], activity, "right"))
    for number, blocks in enumerate(area.rounds):
        near = area.around(known)[:, blocks].astype(np.int64)
        count = np.maximum(near[0], 1)
        spread = (near[3:] * count - near[1:3] ** 2) // count**2
        expected = np.rint(near[1:3] / (count + 0.5)).astype(np.int64)
        scale = np.searchsorted([2, 8, 32, 128], spread + expected**2 // 4, "right")
        alone = np.searchsorted([1, 3, 6, 12], np.abs(before[:, blocks]), "right")
        context = np.where(near[0] > 0, np.minimum(near[0], 2) * 5 + scale, alone)
        vectors = code(Round(blocks, expected, (number * 5 + near[0]) * 4 + history[blocks], context))
        if np.abs(vectors).max() > MAX_SHIFT:
            raise PacketError("the frame's motion is out of range")
        known[:, blocks] = np.vstack([vectors.any(axis=0), vectors, vectors**2])
    return known[1:3].astype(np.int64)
