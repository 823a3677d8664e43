"""A model, and the steps of its reconstruction one by one. torch is imported when a model is loaded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from flcs import _checks
from flcs._sampler import Sampler
from flcs_shared.codec.layout import BLOCK
from flcs_shared.codec.unpack import Measurements
from flcs_shared.errors import InputError, ModelError
from flcs_shared.extras import require
from flcs_shared.images.resize import Rgb

if TYPE_CHECKING:
    from torch import Tensor

    from flcs._latents import Steps
    from flcs_model import model


class Problem:
    """One image's measurements, to be solved step by step. `Model.problem` gives one.

    z is a float32 tensor on the model's device: [1, channel, height / 2, width / 2] of the image padded to
    whole blocks for the field preset, and [tile, channel] for the paper's.
    """

    def __init__(self, steps: Steps, shape: tuple[int, int]) -> None:
        self._steps, self._shape = steps, shape
        self._start = steps.solve().detach()

    def solve(self) -> Tensor:
        """The latent z that the Solver gives."""
        return self._start.clone()

    def misfit(self, z: Tensor) -> Tensor:
        """The loss that `refine` lowers: how far z's image is from the measurements. It has a gradient."""
        return self._steps.misfit(self._checked(z)).sum()

    def refine(self, z: Tensor, steps: int) -> Tensor:
        """A new z, after that many steps of descent on `misfit`."""
        return self._steps.refine(self._checked(z), _checks.whole("steps", steps))

    def image(self, z: Tensor) -> Tensor:
        """The Rebuilder's image [height, width, 3] on the scale 0..255, unrounded. It has a gradient."""
        return self._steps.image(self._checked(z))[: self._shape[0], : self._shape[1]]

    def rebuild(self, z: Tensor) -> Rgb:
        """The same image as uint8 [height, width, 3]."""
        return self.image(z).detach().round().clamp(0, 255).byte().contiguous().cpu().numpy()

    def _checked(self, z: Tensor) -> Tensor:
        if not isinstance(z, type(self._start)) or z.shape != self._start.shape:
            raise InputError(
                f"`z` must be a tensor of shape {tuple(self._start.shape)}, as solve() gives.", "z"
            )
        return z.to(self._start)


class Model:
    """A sampler, and the networks that rebuild images from its measurements. `load_model` gives one."""

    def __init__(self, inner: model.Model) -> None:
        self._inner = inner
        self.id = inner.id
        self.preset = inner.preset
        """`field` or `paper`."""
        self.has_second_pass = inner.has_second_pass
        self.sampler = Sampler(inner.sampler)

    def __repr__(self) -> str:
        return f"<flcs.Model {self.id}: {self.preset} preset, sampler {self.sampler.id}>"

    def reconstruct(self, frames: Iterable[Measurements], refine: int | None = None) -> list[Rgb]:
        """Each frame's first pass as uint8 [height, width, 3], after `refine` steps, or the default."""
        return self._inner.reconstruct(*_request(frames, refine))

    def second_pass(self, frames: Iterable[Measurements], refine: int | None = None) -> list[Rgb]:
        """Better images than `reconstruct` gives, of consecutive frames of one stream.

        Each is helped by the frame before it and the three after. With no second pass, it is the first.
        """
        batch, steps = _request(frames, refine)
        return self._inner.second_pass(batch, range(len(batch)), steps)

    def problem(
        self, y: ArrayLike | Measurements, shape: Sequence[int] | None = None, *, part: int | None = None
    ) -> Problem:
        """The problem of rebuilding an image from `Sampler.measure`'s y, or from `Decoder.unpack`'s result.

        `shape` is as for `Sampler.adjoint`. A packet's frame with a side over 704 pixels is coded in several
        slices, and `part` chooses one of `y.slices`.
        """
        from flcs import _latents

        if not isinstance(y, Measurements):
            values, size = self.sampler._read(y, shape)
            return Problem(_latents.of_exact(self._inner, values), size)
        if y.format.sampler_id != self.sampler.id:
            raise ModelError(f"the frame needs sampler {y.format.sampler_id}, not {self.sampler.id}")
        index, count = _checks.whole("part", part or 0), len(y.slices)
        if index >= count or (part is None and count > 1):
            raise InputError(
                f"The frame's slices are numbered 0 to {count - 1}. Choose one with `part`.", "part"
            )
        tile = y.format.tiles[index]
        left = y.height - tile.top * BLOCK, y.width - tile.left * BLOCK
        size = min(left[0], tile.grid[0] * BLOCK), min(left[1], tile.grid[1] * BLOCK)
        return Problem(_latents.of_slice(self._inner, y.slices[index], tile.grid), size)


def _request(frames: Iterable[Measurements], refine: int | None) -> tuple[list[Measurements], int | None]:
    batch = list(frames) if isinstance(frames, Iterable) else []
    if not isinstance(frames, Iterable) or not all(isinstance(frame, Measurements) for frame in batch):
        raise InputError("`frames` must be a list of what Decoder.unpack gives.", "frames")
    return batch, None if refine is None else _checks.whole("refine", refine)


def load_model(path: _checks.AnyPath | None = None, device: str | None = None) -> Model:
    """The model in a .flcs file, or the starter. `device` is torch's; by default CUDA if there is one."""
    require("server", "torch")
    import torch

    from flcs_model import load

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts that it was built with CUDA
        raise InputError(f"`device` {device!r} cannot be used: {error}", "device") from error
    return Model(load.load_model(_checks.path_of(path), device))


def starter_for(sampler_id: str) -> Model | None:
    """The starter with the bundled sampler of that id, if there is one."""
    from flcs_model import load

    inner = load.starter_for(sampler_id)
    return Model(inner) if inner else None
