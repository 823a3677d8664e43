"""The `field` preset's model: a lapped sampler, a convolutional decoder and perhaps a backdrop."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcs_model.field.backdrop import Backdrop, BackdropGate
from flcs_model.field.evidence import Evidence
from flcs_model.field.networks import Config, Decoder
from flcs_model.field.refine import Problem
from flcs_model.field.sampler import TorchSampler
from flcs_model.model import Job, Model, from_arrays, from_pixels, to_arrays, to_pixels
from flcs_shared.codec.body import FrameFormat, Tile
from flcs_shared.codec.layout import BLOCK, ROWS, Grid
from flcs_shared.codec.sampler import FieldSampler
from flcs_shared.codec.slices import tile_pixels
from flcs_shared.codec.unpack import Measurements
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.npz import Arrays

T = TypeVar("T")

MAX_WIDTH, MAX_DEPTH = 512, 16
_SPREAD = (0.7548777, 0.5698403)  # the plastic number's inverse powers, which scatter points evenly
_BATCH_BLOCKS = {"cpu": 1200, "cuda": 20_000}  # solved at once, which bounds memory whatever the frame size


class FieldModel(Model):
    preset = "field"
    sampler: FieldSampler

    def __init__(
        self,
        sampler: FieldSampler,
        decoder: Decoder,
        device: str | None = "cpu",
        backdrop: Backdrop | None = None,
    ) -> None:
        super().__init__(sampler, device)
        self.decoder: Decoder = decoder.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.phi = TorchSampler(sampler.phi).to(self.device)
        self.backdrop = backdrop and Backdrop(backdrop.image, backdrop.gate.to(self.device))

    @torch.no_grad()
    def solve(self, evidence: Evidence, refine: int | None = None) -> Tensor:
        """Solve for z, refine it, and rebuild images [batch, 3, height, width], less 128."""
        problem = Problem(self.phi, self.decoder, evidence)
        with torch.autocast("cuda", torch.float16, enabled=self.device.type == "cuda"):
            z = problem.solve()
            correction = problem.correction(z)
        steps = problem.default_steps(correction) if refine is None else torch.tensor(refine)
        if steps.any():
            correction = problem.correction(problem.refine(z.float(), steps))
        return problem.image(correction)

    def linear_image(self, frame: Measurements) -> Rgb:
        image = np.empty((frame.height, frame.width, 3), np.uint8)
        for piece, tile in zip(frame.slices, frame.format.tiles, strict=True):
            y = torch.tensor(piece.y, device=self.device).float().reshape(1, -1, *tile.grid)
            tile.paste(to_pixels(self.phi.adjoint(y))[0], image)
        return image

    def _parts(self) -> Arrays:
        config = self.decoder.config
        arrays = {
            "model.shape": np.array([config.widths, config.depths], np.int16),
            **to_arrays(self.decoder, "decoder"),
        }
        if self.backdrop:
            arrays |= {"model.backdrop": self.backdrop.image, **to_arrays(self.backdrop.gate, "gate")}
        return arrays

    @classmethod
    def from_parts(cls, sampler: FieldSampler, parts: dict[str, Arrays], device: str | None) -> "FieldModel":
        widths, depths = parts["model"]["shape"].tolist()
        if not (0 < min(widths) <= max(widths) <= MAX_WIDTH and max(depths) <= MAX_DEPTH):
            raise ValueError("its size is out of range")
        decoder = from_arrays(lambda: Decoder(Config(tuple(widths), tuple(depths))), parts["decoder"])
        backdrop = None
        if (image := parts["model"].get("backdrop")) is not None:
            backdrop = Backdrop(image.astype(np.uint8), from_arrays(BackdropGate, parts["gate"]))
        return cls(sampler, decoder, device, backdrop)

    def rows_at(self, rate: float, grid: Grid) -> Tensor:
        """Which measurements [row, down, across] to take, for at most `rate` of them to each value.

        Every block takes Phi's first rows. What is left over buys the next row for some, evenly spread.
        """
        blocks = grid[0] * grid[1]
        count, spare = divmod(min(int(rate * blocks * 3 * BLOCK * BLOCK + 1e-9), ROWS * blocks), blocks)
        if count < 1:
            raise InputError(
                "`rate` must be at least 0.0014, one measurement a block, and more if a side is not a "
                f"multiple of {BLOCK}.",
                "rate",
            )
        down, across = np.indices(grid)
        turn = ((down * _SPREAD[0] + across * _SPREAD[1]) % 1).ravel().argsort().argsort().reshape(grid)
        known = self.sampler.order.argsort()[:, None, None] < count + (turn < spare)
        return torch.from_numpy(known).to(self.device)

    def sense(self, images: Sequence[Rgb], rate: float, refine: int | None) -> list[tuple[Rgb, int]]:
        results = [np.empty_like(image) for image in images]
        taken = [0] * len(images)
        alike: dict[tuple[Grid, float], list[tuple[int, Tile]]] = defaultdict(list)
        for index, image in enumerate(images):
            form = FrameFormat.of(self.sampler.id, image.shape[1], image.shape[0])
            whole = form.grid[0] * form.grid[1] * BLOCK * BLOCK * 3  # padding to whole blocks is paid for
            for tile in form.tiles:
                alike[tile.grid, rate * image.size / whole].append((index, tile))
        for (grid, share), jobs in alike.items():
            known = self.rows_at(share, grid)
            for batch in self._batches(jobs, grid):
                x = from_pixels(np.stack([tile_pixels(images[index], tile) for index, tile in batch]))
                y = self.phi(x.to(self.device)) * known
                rebuilt = (
                    self._fit(y, known) if refine is None else self.solve(Evidence.exact(y, known), refine)
                )
                for pixels, (index, tile) in zip(to_pixels(rebuilt), batch, strict=True):
                    tile.paste(pixels, results[index])
                    taken[index] += int(known.sum())
        return list(zip(results, taken, strict=True))

    def _fit(self, y: Tensor, known: Tensor) -> Tensor:
        """The mean of the decoder's answers in four mirrors, moved to agree with exact measurements.

        Phi is orthonormal, so that move is one step and can only lower the error. It beats refinement.
        """
        linear = self.phi.adjoint(y)
        image = torch.stack(
            [
                self.solve(Evidence.exact(self.phi(linear.flip(axes)), known.flip(axes)), 0).flip(axes)
                for axes in ([], [-1], [-2], [-1, -2])
            ]
        ).mean(0)
        return image + self.phi.adjoint(y - self.phi(image) * known)

    def _batches(self, jobs: list[T], grid: Grid) -> list[list[T]]:
        count = max(_BATCH_BLOCKS.get(self.device.type, 1) // (grid[0] * grid[1]), 1)
        return [jobs[start : start + count] for start in range(0, len(jobs), count)]

    def _rebuild(self, slices: Sequence[Job], refine: int | None) -> None:
        alike: dict[Grid, list[Job]] = defaultdict(list)
        for job in slices:
            alike[job[1].grid].append(job)
        for grid, jobs in alike.items():
            for batch in self._batches(jobs, grid):
                evidence = Evidence.of([piece for piece, _, _ in batch], grid, self.device)
                rebuilt = self.solve(evidence, refine)
                for index, (_, tile, image) in enumerate(batch):
                    if self.backdrop and self.backdrop.image.shape == image.shape:
                        known, scale = tile_pixels(self.backdrop.image, tile), evidence.scale()[index]
                        rebuilt[index] = self.recall(rebuilt[index], known, scale)
                for pixels, (_, tile, image) in zip(to_pixels(rebuilt), batch, strict=True):
                    tile.paste(pixels, image)

    @torch.no_grad()
    def recall(self, image: Tensor, known: Rgb, scale: Tensor) -> Tensor:
        """One image with faint detail restored from `known`, the same part of the backdrop."""
        assert self.backdrop
        pair = torch.cat([image[None], from_pixels(known[None]).to(self.device)])
        frame, backdrop = functional.pixel_unshuffle(pair, 2).contiguous().chunk(2)
        return image + functional.pixel_shuffle(self.backdrop.gate(frame, backdrop, scale[None]), 2)[0]
