"""Learns Phi: the orthonormal factors under which frames and their changes are sparsest."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from flcs_model.training.footage import Clip
from flcs_shared.codec.layout import ACROSS, BLOCK, DOWN, PLANE, WINDOW
from flcs_shared.codec.transform import SCALE
from flcs_shared.storage.npz import Arrays

_STEP = 24.0  # about where a measurement starts to cost bits at the default quality


def _cosines(size: int, shift: float = 0.0) -> Tensor:
    """The orthonormal DCT-II, or with a shift of a half the DCT-IV."""
    index = torch.arange(size, dtype=torch.float32)
    return nn.functional.normalize(
        torch.cos(math.pi * (index[:, None] + shift) * (index + 0.5) / size), dim=1
    )


def _rotation(angles: Tensor) -> Tensor:
    return torch.linalg.matrix_exp(angles - angles.T)  # type: ignore[no-any-return]


class LappedBasis(nn.Module):
    """A symmetric lapped orthonormal basis, whatever its parameters. Only its first row sees a flat input."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        self.edge = nn.Parameter(torch.zeros(side // 4, side // 4))
        self.even = nn.Parameter(torch.zeros(side // 2 - 1, side // 2 - 1))
        self.odd = nn.Parameter(torch.zeros(side // 2, side // 2))

    def forward(self) -> Tensor:
        side, edge = self.side, self.side // 4
        # Across each block edge, keep the sums of mirrored samples and rotate their differences.
        eye = torch.eye(edge)
        flip = eye.flip(0)
        turn = _rotation(self.edge) @ flip @ _cosines(edge).T @ _cosines(edge, 0.5) @ flip
        fold = torch.cat([torch.cat([eye, flip], 1), torch.cat([flip, -eye], 1)])
        lap = fold @ torch.block_diag(eye, turn) @ fold / 2
        window = torch.block_diag(lap[edge:], torch.eye(side - 2 * edge), lap[:edge])  # [side, 1.5 side]
        cosines = _cosines(side)
        even = torch.block_diag(torch.ones(1, 1), _rotation(self.even)) @ cosines[::2]
        odd = _rotation(self.odd) @ cosines[1::2]
        basis: Tensor = torch.stack([even, odd], 1).reshape(side, side) @ window
        return basis


def learn_phi(clips: Iterator[Clip], steps: int) -> Arrays:
    """Phi's arrays for a sampler file, after `steps` clips."""
    luma, chroma, tilt = LappedBasis(BLOCK), LappedBasis(BLOCK // 2), nn.Parameter(torch.zeros(2, 2))
    start = nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
    optimiser = torch.optim.Adam([*luma.parameters(), *chroma.parameters(), tilt], 0.01)
    energy = torch.zeros(3, BLOCK, BLOCK)
    for step in range(steps + 1):
        colour = torch.cat([start[:1], _rotation(tilt) @ start[1:]])
        first, second = (torch.from_numpy(frame.astype(np.float32)) for frame in (next(clips) * 2)[:2])
        planes = (torch.stack([first - 128, second - first]) @ colour.T).permute(3, 0, 1, 2)
        windows = planes.unfold(2, WINDOW, BLOCK).unfold(3, WINDOW, BLOCK)  # [plane, 2, down, across, 24, 24]
        bases = luma(), chroma()
        wide = bases[1].repeat_interleave(2, 1) / math.sqrt(2)
        ys = [basis @ part @ basis.T for basis, part in zip((bases[0], wide, wide), windows, strict=True)]
        for plane, y in enumerate(ys):
            energy[plane, : y.shape[-1], : y.shape[-1]] += y.detach()[0].square().mean((0, 1))
        if step < steps:
            optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
            optimiser.zero_grad()
            torch.stack([torch.log1p((y / _STEP).square()).sum() for y in ys]).sum().log().backward()
            optimiser.step()
    factors = {"colour": colour, "luma": bases[0], "chroma": bases[1]}
    arrays: Arrays = {
        name: (factor.detach() * SCALE).round().short().numpy() for name, factor in factors.items()
    }
    arrays["order"] = np.argsort(-energy.numpy()[PLANE, DOWN, ACROSS], kind="stable").astype(np.int16)
    return arrays
