"""The Solver and the Rebuilder. Shapes are [batch, channel, height, width] at the stated resolution."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flcs_model.field.evidence import CHANNELS


@dataclass(frozen=True)
class Config:
    widths: tuple[int, ...] = (32, 64, 96)  # at a half, a quarter and an eighth of full resolution
    depths: tuple[int, ...] = (1, 2, 1)  # residual blocks at each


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
        half, quarter, eighth = config.widths
        self.enter = nn.Conv2d(CHANNELS, half, 3, padding=1)
        self.half_blocks, self.quarter_blocks, self.eighth_blocks = (
            nn.Sequential(*(Block(width) for _ in range(depth)))
            for width, depth in zip(config.widths, config.depths, strict=True)
        )
        self.to_quarter, self.to_eighth = nn.Conv2d(half, quarter, 2, 2), nn.Conv2d(quarter, eighth, 2, 2)
        self.from_eighth, self.from_quarter = (
            nn.Conv2d(eighth, 4 * quarter, 1),
            nn.Conv2d(quarter, 4 * half, 1),
        )

    def forward(self, planes: Tensor) -> Tensor:
        half: Tensor = self.half_blocks(self.enter(planes))
        quarter = self.quarter_blocks[:1](self.to_quarter(half))
        eighth = self.eighth_blocks(self.to_eighth(quarter))
        quarter = self.quarter_blocks[1:](quarter + functional.pixel_shuffle(self.from_eighth(eighth), 2))
        return half + functional.pixel_shuffle(self.from_quarter(quarter), 2)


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
        self.solver, self.rebuilder = Solver(config), Rebuilder(config)

    def forward(self, planes: Tensor) -> Tensor:
        correction: Tensor = self.rebuilder(self.solver(planes.contiguous(memory_format=torch.channels_last)))
        return correction
