"""The networks of the paper's section 3.1. Images are [batch, 3, 64, 64] in [-1, 1]."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from flcs_shared.codec.tiles import MAX_TILE_ROWS, TILE_VALUES
from flcs_shared.errors import InputError

LATENT = 100  # k
PAPER_WIDTH = 512


@dataclass(frozen=True)
class Config:
    measurements: int  # m
    width: int = PAPER_WIDTH  # channels at 4x4 in the Rebuilder and the Discriminator
    norm: int = 1  # p in equations 15 and 16
    gaussian: bool = False  # Phi stays as it was drawn

    def __post_init__(self) -> None:
        if not 1 <= self.measurements <= MAX_TILE_ROWS:
            raise InputError(
                f"The paper preset takes a `rate` of 0.0001 to {MAX_TILE_ROWS / TILE_VALUES:g}.", "rate"
            )
        if self.width % 8 or not 8 <= self.width <= 2 * PAPER_WIDTH:
            raise InputError(
                f"`width` must be a multiple of 8, up to {2 * PAPER_WIDTH}, not {self.width}.", "width"
            )
        if self.norm not in (1, 2):
            raise InputError(f"`norm` must be 1 or 2, not {self.norm}.", "norm")

    @property
    def channels(self) -> list[int]:
        """At 4, 8, 16, 32 and 64 pixels a side."""
        return [self.width, self.width // 2, self.width // 4, self.width // 8, 3]


class Sampler(nn.Module):
    """y = Phi x (equation 7). x runs over colour, then row, then column."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        # The paper's N(0, 1). The scale matters: Adam's steps soon pull smaller rows towards a few shared
        # directions, and Algorithm 1 then converges slowly.
        self.phi = nn.Parameter(torch.randn(config.measurements, TILE_VALUES))

    def forward(self, image: Tensor) -> Tensor:
        return nn.functional.linear(image.flatten(1), self.phi)  # [batch, m]


class Solver(nn.Module):
    """[mu, sigma] = Sv(y) (equation 8). The last layer gives log sigma, which keeps sigma positive."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for inputs, outputs in pairwise([config.measurements, 1024, 512, 256]):
            self.hidden.extend([nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()])
        self.last = nn.Linear(256, 2 * LATENT)
        nn.init.constant_(self.last.bias[LATENT:], -2)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        mu, log_sigma = self.last(self.hidden(y)).chunk(2, dim=1)  # each [batch, k]
        return mu, log_sigma.exp()


class Rebuilder(nn.Module):
    """x = R(z) (equation 9)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.project = nn.Linear(LATENT, 4 * 4 * config.width)
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(config.channels):
            layer = nn.ConvTranspose2d(inputs, outputs, 5, stride=2, padding=2, output_padding=1)
            self.layers.extend([layer, nn.Tanh()])

    @torch.no_grad()
    def start_smooth(self) -> None:
        """Make each layer a smooth upsampling that mixes channels, which learns sooner than noise does."""
        taps = torch.tensor([1.0, 4, 6, 4, 1]) / 8
        for layer in self.layers:
            if isinstance(layer, nn.ConvTranspose2d) and layer.bias is not None:
                mix = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]))[:, :, None, None]
                layer.weight.normal_(std=0.03 * layer.in_channels**-0.5).add_(mix * taps[:, None] * taps)
                layer.bias.zero_()

    def forward(self, z: Tensor) -> Tensor:
        start = self.project(z).tanh().unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)  # [batch, width, 4, 4]
        image: Tensor = self.layers(start)
        return image


class Discriminator(nn.Module):
    """DCGAN's. It gives a logit, so D(x) is the sigmoid of its output."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for index, (inputs, outputs) in enumerate(pairwise(config.channels[::-1])):
            norm = [nn.BatchNorm2d(outputs)] if index else []
            self.layers.extend([nn.Conv2d(inputs, outputs, 5, stride=2, padding=2), *norm, nn.LeakyReLU(0.2)])
        self.last = nn.Linear(4 * 4 * config.width, 1)

    def forward(self, image: Tensor) -> Tensor:
        features = self.layers(image.contiguous(memory_format=torch.channels_last))  # [batch, width, 4, 4]
        logit: Tensor = self.last(features.flatten(1))[:, 0]
        return logit


class Networks(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.sampler, self.solver = Sampler(config), Solver(config)
        self.rebuilder, self.discriminator = Rebuilder(config), Discriminator(config)
