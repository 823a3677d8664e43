"""What the Solver is shown of a frame: its measurements and earlier frames, as half-resolution planes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcs_model.field.sampler import TorchSampler
from flcs_shared.codec.layout import BLOCK, ROWS, Grid
from flcs_shared.codec.unpack import DecodedSlice

PICTURE = 6  # planes of one picture: four of luma, two of chroma
CHANNELS = 3 * PICTURE + 3 + 4
# How many steps a rebuilt measurement may stray from y, where this frame coded a value and where it did not.
# They are fitted on validation frames, and tighter than the cells, since a true value is likeliest near y.
CODED_TOLERANCE, DROPPED_TOLERANCE = 0.15, 0.3
UNQUANTISED_STEP = 64.0  # the scale at which exact measurements are shown


def likely_error(step: Tensor) -> Tensor:
    """Of a pixel, at half resolution, from each block's step."""
    return functional.interpolate(step, scale_factor=BLOCK // 2, mode="bilinear") / 8


@dataclass(frozen=True)
class Evidence:
    """One rectangle of blocks, in a batch. Shapes are [batch, ..., down, across] in blocks."""

    y: Tensor  # [row]
    coded: Tensor  # [row]: what this frame's bits added to the prediction
    bg_delta: Tensor  # [row]: the running mean of the frames so far, less y
    step: Tensor  # [1]
    notes: Tensor  # [3]: recent mean_activity, whether the slice stands alone, how few rows were measured
    known: Tensor  # [row], or [row, 1, 1] for all blocks: which were measured
    tolerance: Tensor  # [row], or [1] for all: how far refinement lets a measurement stray from y

    @classmethod
    def of(cls, pieces: Sequence[DecodedSlice], grid: Grid, device: torch.device | None = None) -> "Evidence":
        def stack(name: str) -> Tensor:
            arrays = np.stack([getattr(piece, name) for piece in pieces])
            return torch.from_numpy(arrays).to(device).float().reshape(len(pieces), -1, *grid)

        step = stack("step")
        alone = step.new_tensor([piece.alone for piece in pieces])[:, None, None, None].expand_as(step)
        notes = torch.cat([stack("mean_activity") / 96, alone, step * 0], 1)
        known = step.new_ones(len(pieces), ROWS, 1, 1)
        coded = stack("coded")
        tolerance = step * torch.where(coded != 0, CODED_TOLERANCE, DROPPED_TOLERANCE)
        return cls(stack("y"), coded, stack("bg_delta"), step, notes, known, tolerance)

    @classmethod
    def exact(cls, y: Tensor, known: Tensor) -> "Evidence":
        """Unquantised measurements of lone images, of which only `known` [row, down, across] were taken."""
        known = known.float().expand_as(y)
        y, one = y * known, torch.ones_like(y[:, :1])
        notes = torch.cat([one * 0, one, 0.5 + 0.25 * (ROWS / known.sum(1, keepdim=True)).log2()], 1)
        return cls(y, y * 0, y * 0, one * UNQUANTISED_STEP, notes, known, one * 0)

    def scale(self) -> Tensor:
        return likely_error(self.step)

    def planes(self, sampler: TorchSampler) -> tuple[Tensor, Tensor, Tensor]:
        """The Solver's input [CHANNELS], the linear picture [PICTURE], and the scale of its error [1]."""
        scale = self.scale()
        linear, coded, bg_delta = sampler.pictures(torch.cat([self.y, self.coded, self.bg_delta])).chunk(3)
        coarse = torch.cat([linear[:, :4].mean(1, keepdim=True), linear[:, 4:]], 1)
        smooth = functional.avg_pool2d(coarse, 3, 1, 1, count_include_pad=False)
        detail = linear - smooth[:, [0, 0, 0, 0, 1, 2]]
        changes = torch.cat([detail, coded * (1 - self.notes[:, 1:2, :1, :1]), bg_delta], 1) / (2 * scale)
        notes = torch.cat([self.notes, (self.step / 56).log2() / 2], 1)
        notes = functional.interpolate(notes, scale_factor=BLOCK // 2)
        # Squashed, since a change of scene or a fine step would otherwise give huge inputs.
        return (
            torch.cat([changes * (1 + changes.square() / 36).rsqrt(), smooth / 128, notes], 1),
            linear,
            scale,
        )
