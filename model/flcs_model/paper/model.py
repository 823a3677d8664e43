"""The `paper` preset's model: Algorithm 1 on each 64x64 tile of an image."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from flcs_model.model import Job, Model, adam, from_arrays, to_arrays
from flcs_model.paper.networks import Config, Discriminator, Rebuilder, Solver
from flcs_shared.codec.layout import BLOCK, Floats
from flcs_shared.codec.sampler import PaperSampler
from flcs_shared.codec.tiles import TILE, TILE_VALUES, from_tiles, to_tiles
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.npz import Arrays

STEPS, LEARNING_RATE = 100, 0.05  # of Algorithm 1
_BATCH = {"cpu": 64, "cuda": 1024}  # tiles


def _server_networks(config: Config) -> nn.ModuleDict:
    """All but the Sampler. The Discriminator is kept only so that training can go on."""
    return nn.ModuleDict(
        {"solver": Solver(config), "rebuilder": Rebuilder(config), "discriminator": Discriminator(config)}
    )


class PaperModel(Model):
    preset = "paper"
    sampler: PaperSampler

    def __init__(
        self, sampler: PaperSampler, config: Config, networks: nn.ModuleDict, device: str | None = "cpu"
    ) -> None:
        super().__init__(sampler, device)
        self.config = config
        self.networks = networks.to(self.device).eval().requires_grad_(False)

    @cached_property
    def phi(self) -> Tensor:
        return torch.from_numpy(self.sampler.directions * self.sampler.lengths[:, None]).to(self.device)

    @torch.no_grad()
    def solve(self, y: Tensor, steps: int | None = None) -> Tensor:
        """Algorithm 1, from measurements [tile, m] to tiles [tile, n] in [-1, 1]."""
        parts = y.tensor_split(-(-len(y) // _BATCH[self.device.type]))
        return torch.cat([self.rebuild(self.refine(self.networks["solver"](y)[0], y, steps)) for y in parts])

    def rebuild(self, z: Tensor) -> Tensor:
        image: Tensor = self.networks["rebuilder"](z)
        return image.flatten(1)

    def misfit(self, z: Tensor, y: Tensor) -> Tensor:
        """Equation 18, for each tile."""
        return (self.rebuild(z) @ self.phi.T - y).square().sum(1)

    def refine(self, z: Tensor, y: Tensor, steps: int | None) -> Tensor:
        return adam(lambda z: self.misfit(z, y), z, STEPS if steps is None else steps, LEARNING_RATE)

    def from_node(self, y: Floats) -> Tensor:
        """A node's [tile, m], whose rows have length 1 and whose pixels are 0..255, at the paper's scale."""
        return torch.from_numpy(y * (self.sampler.lengths / np.float32(127.5))).to(self.device)

    def _parts(self) -> Arrays:
        shape = np.array(astuple(self.config)[1:], np.int16)
        return {"model.shape": shape, **to_arrays(self.networks, "networks")}

    @classmethod
    def from_parts(cls, sampler: PaperSampler, parts: dict[str, Arrays], device: str | None) -> "PaperModel":
        width, norm, gaussian = parts["model"]["shape"].tolist()
        config = Config(len(sampler.lengths), width, norm, bool(gaussian))
        return cls(sampler, config, from_arrays(lambda: _server_networks(config), parts["networks"]), device)

    def sense(self, images: Sequence[Rgb], rate: float, refine: int | None) -> list[tuple[Rgb, int]]:
        rows = self.config.measurements
        if rows != rows_at(rate):
            raise InputError(
                f"A paper model works at the rate that it was trained for, here {self.rate:g}. "
                f"Give `rate` {self.rate:g}, or train another with `rate` {rate:g}.",
                "rate",
            )
        tiles = [to_tiles(image) for image in images]
        x = to_signal(np.concatenate(tiles)).to(self.device)
        rebuilt = _split(from_signal(self.solve(x @ self.phi.T, refine)), [len(part) for part in tiles])
        return [
            (from_tiles(part, *image.shape[:2]), rows * len(part))
            for part, image in zip(rebuilt, images, strict=True)
        ]

    @property
    def rate(self) -> float:
        """The shortest decimal that gives this model's number of measurements."""
        middle = (self.config.measurements + 0.5) / TILE_VALUES
        return next(
            r for digits in range(1, 7) if rows_at(r := round(middle, digits)) == self.config.measurements
        )

    def _rebuild(self, jobs: Sequence[Job], refine: int | None, *, second: bool) -> None:
        if not jobs:
            return
        ys = [(job.piece.y * job.piece.step).T for job in jobs]
        tiles = from_signal(self.solve(self.from_node(np.concatenate(ys)), refine))
        for part, (_, tile, image, _) in zip(_split(tiles, [len(y) for y in ys]), jobs, strict=True):
            tile.paste(from_tiles(part, tile.grid[0] * BLOCK, tile.grid[1] * BLOCK), image)


def rows_at(rate: float) -> int:
    """m for the sampling rate m / n, rounded down."""
    return int(rate * TILE_VALUES + 1e-9)


def to_signal(tiles: Rgb) -> Tensor:
    """0..255 to the paper's [-1, 1]."""
    return torch.from_numpy(tiles / np.float32(127.5) - 1)


def from_signal(x: Tensor) -> Rgb:
    return ((x + 1) * 127.5).nan_to_num().round().clamp(0, 255).byte().cpu().numpy()


def as_images(x: Tensor) -> Tensor:
    return x.reshape(-1, 3, TILE, TILE)


def _split(tiles: Rgb, counts: Sequence[int]) -> list[Rgb]:
    return np.split(tiles, np.cumsum(counts)[:-1])
