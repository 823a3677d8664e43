"""One slice of one frame, from the state that the last frame left to the state that this one leaves.

The node and the server run this same walk. They differ only in the SliceCoder: the node's chooses and writes
each value, the server's reads it.
"""

import zlib
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from flcs_shared.codec.body import LEVELS, Quantiser, Tile
from flcs_shared.codec.context import ONE, size_of
from flcs_shared.codec.layout import BLOCK, ROWS, Floats, Grid, Ints, Shorts, around
from flcs_shared.codec.motion import Round, relight, walk_vectors
from flcs_shared.codec.predict import BACKGROUND_UNIT, SCENE_FEATURES, BandPrediction, Coded, Predictor
from flcs_shared.codec.sampler import FieldSampler
from flcs_shared.images.resize import Rgb

STEPS = np.array([(16 + level % 16) * 2 ** (level // 16) / 8 for level in range(LEVELS)], np.float32)
BUSY = 128  # the mean_activity from which a block gets no emphasis


@dataclass(frozen=True)
class SliceState:
    last: Shorts  # [row, block]: the decoded measurements
    bg_delta: Shorts  # [row, block]: the running mean of the frames, less `last`, in BACKGROUND_UNITs
    vectors: Shorts  # [2, block]
    history: Shorts  # [3, block]: the last frame's activity, its running mean, and the last level

    def checksum(self) -> int:
        return zlib.crc32(self.last.data) & 0xFFFF


class SliceCoder(Protocol):
    def light(self, last: Shorts) -> Ints:
        """The change of light [3, 4]."""

    def look(self, last: Floats, luma: Floats) -> None:
        """Receives the last frame in this frame's light, before any vectors are asked for."""

    def vectors(self, lattice: Round) -> Ints:
        """The vectors [2, n] of a round's blocks."""

    def band(self, predicted: BandPrediction) -> Coded:
        """See `predict.CodeBand`."""


def walk_slice(
    sampler: FieldSampler, grid: Grid, before: SliceState | None, quantiser: Quantiser, coder: SliceCoder
) -> tuple[SliceState, Predictor]:
    """Code a slice. With no `before`, it stands alone."""
    count = grid[0] * grid[1]
    if before is None:
        moved = bg_delta = np.zeros((ROWS, count), np.float32)
        vectors, change = np.zeros((2, count), np.int64), 0
        history = np.zeros((3, count), np.float32)
        history[1], history[2] = BUSY // 2, quantiser.level
        levels = np.full(count, quantiser.level)
    else:
        history = before.history.astype(np.float32)
        light = coder.light(before.last)
        change = int(np.abs(light[:, :3]).sum())
        moved, bg_delta, vectors = _references(sampler, grid, before, light, coder)
        mean_activity = (around(history[1], grid) + 7 * history[1]).astype(np.int64) // 16
        levels = np.maximum(
            quantiser.level - quantiser.emphasis * np.maximum(BUSY - mean_activity, 0) // BUSY, 0
        )

    shifts = vectors.astype(np.float32)
    # Alone, level, change of level, activity, mean activity, motion, unevenness of motion, change of light.
    scene = np.empty((SCENE_FEATURES, count), np.float32)
    scene[0], scene[1], scene[2] = ONE * (before is None), 2 * (levels - 72), 4 * (levels - history[2])
    scene[3:5] = history[:2]
    scene[5], scene[6] = np.abs(shifts).sum(axis=0), np.abs(shifts - around(shifts, grid) / 9).sum(axis=0)
    scene[7] = change
    scene[5:] = size_of(scene[5:], 32)
    predictor = Predictor(sampler.stages, moved, bg_delta, STEPS[levels], grid)
    predictor.walk(scene, coder.band)

    relative = STEPS[levels] / STEPS[quantiser.level]
    history[0], history[2] = size_of(predictor.activity, 32), levels
    if before is not None:
        now = size_of(predictor.activity * relative * relative, 32)
        history[1] = (3 * history[1] + now) // 4
    kept = np.zeros_like(predictor.bg_delta) if before is None else predictor.bg_delta
    return SliceState(predictor.decoded, kept, vectors.astype(np.int16), history.astype(np.int16)), predictor


def _references(
    sampler: FieldSampler, grid: Grid, before: SliceState, light: Ints, coder: SliceCoder
) -> tuple[Floats, Floats, Ints]:
    """The last frame relit and moved, the background's difference from that, and the vectors."""
    last = relight(before.last, light)
    luma = sampler.shifter.plane(last, 0, grid)
    coder.look(last, luma)
    vectors = walk_vectors(grid, before.history[0], before.vectors.astype(np.int64), coder.vectors)
    bg_delta = before.bg_delta * np.float32(BACKGROUND_UNIT)
    bg_delta += last
    sampler.shifter.shift(last, luma, vectors, grid)
    bg_delta -= last
    return last, bg_delta, vectors


def tile_pixels(image: Rgb, tile: Tile) -> Rgb:
    """A tile's pixels, with the frame's last row and column repeated to fill whole blocks."""
    pixels = image[tile.pixels]
    down, across = (blocks * BLOCK - side for blocks, side in zip(tile.grid, pixels.shape, strict=False))
    return np.pad(pixels, ((0, down), (0, across), (0, 0)), "edge") if down or across else pixels
