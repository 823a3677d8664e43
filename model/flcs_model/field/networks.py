"""The Solver and the Rebuilder. Shapes are [batch, channel, height, width] at the stated resolution."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from flcs_model.field.evidence import CHANNELS
from flcs_model.field.neighbours import NEIGHBOUR_CHANNELS


@dataclass(frozen=True)
class Config:
    """The shape of a U-Net, by level: a half of full resolution, a quarter, and so on."""

    widths: tuple[int, ...]
    down: tuple[int, ...]  # residual blocks on the way down
    up: tuple[int, ...]  # and on the way up, at each level but the lowest
    inputs: int = CHANNELS


FIRST_PASS = Config((32, 64, 96), (1, 1, 1), (0, 1))
SECOND_PASS = Config((48, 96, 160, 224), (1, 2, 2, 2), (1, 2, 2), CHANNELS + NEIGHBOUR_CHANNELS)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.second(self.first(x).relu_())
        return out.add_(x)


class Solver(nn.Module):
    """A U-Net from a frame's evidence to its latent map z, both at half resolution."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        widths = config.widths
        self.enter = nn.Conv2d(config.inputs, widths[0], 3, padding=1)
        self.down, self.up = _blocks(widths, config.down), _blocks(widths[:-1], config.up)
        self.into = nn.ModuleList(nn.Conv2d(upper, lower, 2, 2) for upper, lower in pairwise(widths))
        self.out_of = nn.ModuleList(nn.Conv2d(lower, 4 * upper, 1) for upper, lower in pairwise(widths))

    def forward(self, planes: Tensor) -> Tensor:
        skips = [self.down[0](self.enter(planes))]
        for level, into in enumerate(self.into, 1):
            skips.append(self.down[level](into(skips[-1])))
        z: Tensor = skips.pop()
        for level in reversed(range(len(skips))):
            z = self.up[level](functional.pixel_shuffle(self.out_of[level](z), 2).add_(skips.pop()))
        return z


def _blocks(widths: tuple[int, ...], depths: tuple[int, ...]) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(*(Block(width) for _ in range(depth)))
        for width, depth in zip(widths, depths, strict=True)
    )


class Rebuilder(nn.Module):
    """From z to a correction of the linear image's 2x2 RGB squares, in units of its likely error."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.widths[0]
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.last = nn.Conv2d(width, 12, 3, padding=1)
        with torch.no_grad():  # an untrained model gives the linear image
            for parameter in self.last.parameters():
                parameter.zero_()

    def forward(self, z: Tensor) -> Tensor:
        correction: Tensor = self.last(self.first(z).relu_() + z)
        return correction


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.ranges: Tensor | None = None  # with these, it can run in 8 bits (quick.py)
        self.solver, self.rebuilder = Solver(config), Rebuilder(config)

    def forward(self, planes: Tensor) -> Tensor:
        correction: Tensor = self.rebuilder(self.solver(planes.contiguous(memory_format=torch.channels_last)))
        return correction
