"""Runs the node's own coder over a clip, so that training sees exactly what a server will."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flcs_model.training.footage import Clip
from flcs_shared.codec.body import FrameFormat, Tile
from flcs_shared.codec.encoder import DEFAULT_QUALITY, quantiser_for
from flcs_shared.codec.layout import BLOCK, Floats, Grid, Ints
from flcs_shared.codec.motion import Round
from flcs_shared.codec.predict import BandPrediction, Coded
from flcs_shared.codec.quantise import RdoQuantiser
from flcs_shared.codec.sampler import FieldSampler
from flcs_shared.codec.slices import STEPS, walk_slice
from flcs_shared.codec.transform import Picture
from flcs_shared.codec.unpack import DecodedSlice
from flcs_shared.images.resize import Rgb


class TracedQuantiser(RdoQuantiser):
    """An RdoQuantiser that keeps what it was asked and what it chose."""

    def __init__(self, sampler: FieldSampler, picture: Picture, y: Floats, step: float) -> None:
        super().__init__(sampler, picture, y, step)
        self.bands: list[tuple[BandPrediction, Coded]] = []
        self.rounds: list[tuple[Round, Ints]] = []

    def vectors(self, lattice: Round) -> Ints:
        vectors = super().vectors(lattice)
        self.rounds.append((lattice, vectors))
        return vectors

    def band(self, predicted: BandPrediction) -> Coded:
        coded = super().band(predicted)
        self.bands.append((predicted, coded))
        return coded


@dataclass(frozen=True)
class Simulated:
    pixels: Rgb
    grid: Grid
    piece: DecodedSlice
    trace: TracedQuantiser
    size: int  # bytes


def simulate(sampler: FieldSampler, clip: Clip, quality: int) -> Iterator[Simulated]:
    """Code a clip as one slice. Its sides are whole blocks."""
    grid = (clip[0].shape[0] // BLOCK, clip[0].shape[1] // BLOCK)
    tile, state = Tile(0, 0, grid), None
    form = FrameFormat(sampler.id, grid[1] * BLOCK, grid[0] * BLOCK, (1, 1)).predicting("")
    for age, pixels in enumerate(clip):
        quantiser, picture = quantiser_for(quality, age, len(clip)), Picture(pixels)
        trace = TracedQuantiser(sampler, picture, sampler.measure(picture), float(STEPS[quantiser.level]))
        state, values = walk_slice(sampler, form, tile, state, quantiser, None, trace)
        piece = DecodedSlice.of(state, values, alone=age == 0)
        yield Simulated(pixels, grid, piece, trace, len(trace.writer.finish()))


def draw_quality(rng: np.random.Generator) -> int:
    """Mostly near the default, and sometimes anything."""
    quality = rng.uniform(1, 100) if rng.random() < 0.15 else rng.normal(DEFAULT_QUALITY - 2, 11)
    return int(np.clip(quality, 1, 100))
