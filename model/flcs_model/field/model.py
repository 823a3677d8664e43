"""The `field` preset's model: a lapped sampler, a decoder for each pass and perhaps a backdrop."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from flcs_model.field.backdrop import Backdrop, BackdropGate
from flcs_model.field.evidence import Evidence, likely_error
from flcs_model.field.neighbours import NEIGHBOUR_CHANNELS, View, neighbour_planes
from flcs_model.field.networks import FIRST_PASS, SECOND_PASS, Config, Decoder
from flcs_model.field.quick import QuickDecoder, trace
from flcs_model.field.refine import Problem, pull
from flcs_model.field.sampler import TorchSampler
from flcs_model.model import Job, Model, from_arrays, from_pixels, to_arrays, to_pixels
from flcs_shared.codec.body import FrameFormat, Tile
from flcs_shared.codec.layout import BLOCK, ROWS, Grid
from flcs_shared.codec.sampler import FieldSampler
from flcs_shared.codec.slices import tile_pixels
from flcs_shared.codec.unpack import DecodedSlice, Measurements
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.npz import Arrays

T = TypeVar("T")

MAX_WIDTH, MAX_DEPTH = 512, 16
MAX_LEVELS = 4  # the lowest has one sample a block
LEAST_RATE = 0.0014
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
        second: Decoder | None = None,
    ) -> None:
        """`decoder` makes the first pass, and `second` the second."""
        super().__init__(sampler, device)
        self.decoder, self.second = self._placed(decoder), second and self._placed(second)
        self.has_second_pass = second is not None
        self.phi = TorchSampler(sampler.phi).to(self.device)
        self.backdrop = backdrop and Backdrop(backdrop.image, backdrop.gate.to(self.device))
        # After freeing such a block, glibc keeps freed memory and need not fault it in again.
        bytes(31 << 20)

    def _placed(self, decoder: Decoder) -> Decoder:
        placed: Decoder = decoder.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return placed

    @cached_property
    def _quick(self) -> QuickDecoder | None:
        return (
            QuickDecoder(self.decoder)
            if self.device.type == "cpu" and self.decoder.ranges is not None
            else None
        )

    def replace(self, **parts: Any) -> "FieldModel":
        """A model with some of its sampler, decoder, backdrop and second replaced."""
        own = {name: getattr(self, name) for name in ("sampler", "decoder", "backdrop", "second")}
        return FieldModel(device=str(self.device), **own | parts)

    @torch.no_grad()
    def solve(
        self, evidence: Evidence, refine: int | None = None, neighbours: Tensor | None = None
    ) -> Tensor:
        """Solve for z, refine it, and rebuild images [batch, 3, height, width], less 128.

        With the planes of `neighbours`, this is the second pass.
        """
        decoder = self.decoder if neighbours is None else self.second
        assert decoder
        problem = Problem(self.phi, decoder, evidence, neighbours)
        if neighbours is None and not refine and self._quick and not problem.fine().any():
            return problem.quick_image(self._quick)
        with torch.autocast("cuda", torch.float16, enabled=self.device.type == "cuda"):
            z = problem.solve()
            correction = problem.correction(z)
        steps = problem.default_steps(correction) if refine is None else torch.tensor(refine)
        if steps.any():
            correction = problem.correction(problem.refine(z.float(), steps))
        image = problem.image(correction)
        return pull(self.phi, evidence, image) if neighbours is not None and refine is None else image

    def linear_image(self, frame: Measurements) -> Rgb:
        image = np.empty((frame.height, frame.width, 3), np.uint8)
        for piece, tile in zip(frame.slices, frame.format.tiles, strict=True):
            y = torch.tensor(piece.y, device=self.device).float().reshape(1, -1, *tile.grid)
            tile.paste(to_pixels(self.phi.adjoint(y))[0], image)
        return image

    def _parts(self) -> Arrays:
        arrays = _decoder_arrays(self.decoder, "decoder")
        if self.second:
            arrays |= _decoder_arrays(self.second, "second")
        if self.backdrop:
            arrays |= {"model.backdrop": self.backdrop.image, **to_arrays(self.backdrop.gate, "gate")}
        return arrays

    @classmethod
    def from_parts(cls, sampler: FieldSampler, parts: dict[str, Arrays], device: str | None) -> "FieldModel":
        if parts["model"]["version"] == 1:
            parts = parts | {"decoder": _from_version_1(parts["decoder"], parts["model"]["shape"])}
        decoder = _decoder(parts["decoder"], FIRST_PASS.inputs)
        second = _decoder(parts["second"], SECOND_PASS.inputs) if "second" in parts else None
        backdrop = None
        if (image := parts["model"].get("backdrop")) is not None:
            backdrop = Backdrop(image.astype(np.uint8), from_arrays(BackdropGate, parts["gate"]))
        return cls(sampler, decoder, device, backdrop, second)

    def rows_at(self, rate: float, grid: Grid) -> Tensor:
        """Which measurements [row, down, across] to take, for at most `rate` of them to each value.

        Every block takes Phi's first rows. What is left over buys the next row for some, evenly spread.
        """
        blocks = grid[0] * grid[1]
        count, spare = divmod(min(int(rate * blocks * 3 * BLOCK * BLOCK + 1e-9), ROWS * blocks), blocks)
        if count < 1:
            raise InputError(
                f"`rate` must be at least {LEAST_RATE}, one measurement a block, and more if a side is not a "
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
                second = self._second_is_better(y, known, self.rows_at(max(0.8 * share, LEAST_RATE), grid))
                rebuilt = (
                    self._fit(y, known, second=second)
                    if refine is None
                    else self._alone(y, known, refine, second=second)
                )
                for pixels, (index, tile) in zip(to_pixels(rebuilt), batch, strict=True):
                    tile.paste(pixels, results[index])
                    taken[index] += int(known.sum())
        return list(zip(results, taken, strict=True))

    def _alone(self, y: Tensor, known: Tensor, refine: int, *, second: bool) -> Tensor:
        """Images from exact measurements and no other frames, by the first pass's network or the second's."""
        absent = y.new_zeros(len(y), NEIGHBOUR_CHANNELS, *(BLOCK // 2 * side for side in y.shape[2:]))
        return self.solve(Evidence.exact(y, known), refine, absent if second else None)

    def _second_is_better(self, y: Tensor, known: Tensor, fewer: Tensor) -> bool:
        """Whether it better predicts the `known` measurements from `fewer`. A trained first pass can win."""

        def error(second: bool) -> float:
            return float((self.phi(self._alone(y, fewer, 0, second=second)) - y).mul(known).square().sum())

        return self.has_second_pass and error(True) <= error(False)

    def _fit(self, y: Tensor, known: Tensor, *, second: bool) -> Tensor:
        """The mean of the decoder's answers in four mirrors, moved to agree with exact measurements.

        Phi is orthonormal, so that move is one step and can only lower the error. It beats refinement.
        """
        linear = self.phi.adjoint(y)
        image = torch.stack(
            [
                self._alone(self.phi(linear.flip(axes)), known.flip(axes), 0, second=second).flip(axes)
                for axes in ([], [-1], [-2], [-1, -2])
            ]
        ).mean(0)
        return image + self.phi.adjoint(y - self.phi(image) * known)

    def _batches(self, jobs: list[T], grid: Grid) -> list[list[T]]:
        count = max(_BATCH_BLOCKS.get(self.device.type, 1) // (grid[0] * grid[1]), 1)
        return [jobs[start : start + count] for start in range(0, len(jobs), count)]

    def _rebuild(self, jobs: Sequence[Job], refine: int | None, *, second: bool) -> None:
        for batch, neighbours in self._with_neighbours(jobs) if second else self._in_batches(jobs):
            evidence = Evidence.of([job.piece for job in batch], batch[0].tile.grid, self.device)
            rebuilt = self.solve(evidence, refine, neighbours)
            for index, (_, tile, image, _) in enumerate(batch):
                if self.backdrop and self.backdrop.image.shape == image.shape:
                    known, scale = tile_pixels(self.backdrop.image, tile), evidence.scale()[index]
                    rebuilt[index] = self.recall(rebuilt[index], known, scale)
            for pixels, job in zip(to_pixels(rebuilt), batch, strict=True):
                job.tile.paste(pixels, job.image)

    def _in_batches(self, jobs: Sequence[Job]) -> list[tuple[list[Job], None]]:
        if self._quick:  # which takes only coarse slices, so no slice's image may depend on another's step
            return [([job], None) for job in jobs]
        alike: dict[Grid, list[Job]] = defaultdict(list)
        for job in jobs:
            alike[job.tile.grid].append(job)
        return [(batch, None) for grid, some in alike.items() for batch in self._batches(some, grid)]

    def _with_neighbours(self, jobs: Sequence[Job]) -> Iterator[tuple[list[Job], Tensor]]:
        """Each job alone, since a batch's size can change its rounding, with its neighbours' planes.

        One slice is followed through all the frames before the next, so only a window's views are held.
        """
        views: dict[int, View] = {}
        for job in sorted(jobs, key=lambda job: (job.tile.top, job.tile.left)):
            window = [piece for piece in (job.piece, *job.neighbours) if piece]
            views = {id(piece): views.get(id(piece)) or self.view(piece, job.tile.grid) for piece in window}
            yield [job], neighbour_planes(views[id(job.piece)], [views.get(id(p)) for p in job.neighbours])

    def view(self, piece: DecodedSlice, grid: Grid) -> View:
        y, step = (torch.tensor(a, device=self.device).reshape(1, -1, *grid) for a in (piece.y, piece.step))
        return View.of(self.phi.pictures(y.float()), likely_error(step))

    @torch.no_grad()
    def recall(self, image: Tensor, known: Rgb, scale: Tensor) -> Tensor:
        """One image with faint detail restored from `known`, the same part of the backdrop."""
        assert self.backdrop
        pair = torch.cat([image[None], from_pixels(known[None]).to(self.device)])
        frame, backdrop = functional.pixel_unshuffle(pair, 2).contiguous().chunk(2)
        return image + functional.pixel_shuffle(self.backdrop.gate(frame, backdrop, scale[None]), 2)[0]


def _decoder_arrays(decoder: Decoder, prefix: str) -> Arrays:
    config = decoder.config
    shape = np.array([config.widths, config.down, (*config.up, 0)], np.int16)
    ranges = {} if decoder.ranges is None else {f"{prefix}.ranges": decoder.ranges.numpy()}
    return {f"{prefix}.shape": shape, **ranges, **to_arrays(decoder, prefix)}


def _decoder(arrays: Arrays, inputs: int) -> Decoder:
    weights = dict(arrays)
    widths, down, up = map(tuple, weights.pop("shape").tolist())
    if (
        not (0 < min(widths) <= max(widths) <= MAX_WIDTH and max(down + up) <= MAX_DEPTH)
        or len(widths) > MAX_LEVELS
    ):
        raise ValueError("its size is out of range")
    ranges = weights.pop("ranges", None)
    decoder = from_arrays(lambda: Decoder(Config(widths, down, up[:-1], inputs)), weights)
    if ranges is not None:
        low, high = ranges.T
        if (
            low.shape != (len(trace(decoder).nodes),)
            or not ((low <= 0) & (high > 0) & (high - low < 1e4)).all()
        ):
            raise ValueError("its ranges do not match its steps")
        decoder.ranges = torch.tensor(ranges)
    return decoder


def _from_version_1(weights: Arrays, shape: NDArray[Any]) -> Arrays:
    """Version 1 had three levels, and all but the first of the middle one's blocks were on the way up."""
    widths, (half, quarter, eighth) = shape.tolist()
    if quarter > MAX_DEPTH:
        raise ValueError("its size is out of range")
    names = {
        "half_blocks": "down.0",
        "quarter_blocks.0": "down.1.0",
        "eighth_blocks": "down.2",
        **{f"quarter_blocks.{block}": f"up.1.{block - 1}" for block in range(1, quarter)},
        "to_quarter": "into.0",
        "to_eighth": "into.1",
        "from_quarter": "out_of.0",
        "from_eighth": "out_of.1",
    }
    for old, new in names.items():
        weights = {name.replace(f".{old}.", f".{new}."): array for name, array in weights.items()}
    return weights | {
        "shape": np.array([widths, [half, min(quarter, 1), eighth], [0, max(quarter - 1, 0), 0]])
    }
