"""A model of either preset: a sampler and its decoder, their file, and reconstruction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from flcs_shared.codec.body import Tile
from flcs_shared.codec.sampler import Sampler
from flcs_shared.codec.unpack import DecodedSlice, Measurements
from flcs_shared.errors import InputError, ModelError
from flcs_shared.images.resize import Rgb
from flcs_shared.storage import npz

Job = tuple[DecodedSlice, Tile, Rgb]  # a slice, its place, and the image that it belongs to

MODEL_VERSION = 1
MAX_MODEL_BYTES = 200_000_000
Network = TypeVar("Network", bound=nn.Module)

Loss = Callable[[Tensor], Tensor]  # from a batch of z to a loss for each


class Model(ABC):
    """What `field.model.FieldModel` and `paper.model.PaperModel` share."""

    preset: str

    def __init__(self, sampler: Sampler, device: str | None) -> None:
        self.sampler, self.device = sampler, choose_device(device)

    @property
    def rate(self) -> float:
        """The share of measurements at which to evaluate it, if none is asked for."""
        return 0.1

    @cached_property
    def id(self) -> str:
        return npz.digest(self._arrays())

    def to_bytes(self) -> bytes:
        return npz.pack(self._arrays())

    def _arrays(self) -> npz.Arrays:
        return {
            "model.version": np.array(MODEL_VERSION, np.int16),
            **{f"sampler.{name}": array for name, array in self.sampler.arrays.items()},
            **self._parts(),
        }

    def reconstruct(self, frames: Sequence[Measurements], refine: int | None = None) -> list[Rgb]:
        """RGB images, after `refine` steps of refinement. By default, as many as the preset chooses."""
        if refine is not None and refine < 0:
            raise InputError(f"`refine` must be 0 or more, not {refine}", "refine")
        images = [np.empty((frame.height, frame.width, 3), np.uint8) for frame in frames]
        jobs: list[Job] = []
        for frame, image in zip(frames, images, strict=True):
            if frame.format.sampler_id != self.sampler.id:
                raise ModelError(f"the frame needs sampler {frame.format.sampler_id}, not {self.sampler.id}")
            jobs += [(*pair, image) for pair in zip(frame.slices, frame.format.tiles, strict=True)]
        self._rebuild(jobs, refine)
        return images

    def linear_image(self, frame: Measurements) -> Rgb | None:
        """Phi^T y with no network, or None for a preset in which that is no picture."""
        return None

    @abstractmethod
    def sense(self, images: Sequence[Rgb], rate: float, refine: int | None) -> list[tuple[Rgb, int]]:
        """Each image as rebuilt from at most that share of exact measurements, and how many were taken."""

    @abstractmethod
    def _rebuild(self, slices: Sequence[Job], refine: int | None) -> None:
        """Paste each slice into its image."""

    @abstractmethod
    def _parts(self) -> npz.Arrays:
        """The file's arrays, apart from the sampler's."""


def choose_device(device: str | None) -> torch.device:
    """With no `device`, CUDA when there is one."""
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def to_pixels(images: Tensor) -> Rgb:
    """[batch, 3, height, width] less 128 -> uint8 [batch, height, width, 3]."""
    return (images + 128).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def from_pixels(pixels: Rgb) -> Tensor:
    return torch.tensor(pixels).permute(0, 3, 1, 2).float() - 128


def to_arrays(network: nn.Module, prefix: str) -> npz.Arrays:
    """Weights as float16. Batch norm's statistics stay in float32, since a variance can pass that range."""
    wide = dict(network.named_buffers())
    return {
        f"{prefix}.{name}": (value.float() if name in wide else value.half()).cpu().numpy()
        for name, value in network.state_dict().items()
    }


def from_arrays(build: Callable[[], Network], arrays: npz.Arrays) -> Network:
    """Raises RuntimeError or ValueError unless the arrays are finite and of the network's shapes."""
    with torch.device("meta"):  # allocate nothing until the file's own weights prove the shape
        network = build()
    weights = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ValueError("a weight is not finite")
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False)


def slope(loss: Loss, z: Tensor) -> tuple[Tensor, Tensor]:
    """Each loss and its gradient. The images of a batch share no z, so one backward pass gives them all."""
    with torch.enable_grad():
        losses = loss(z := z.detach().requires_grad_())
        return losses.detach(), torch.autograd.grad(losses.sum(), z)[0]


def adam(loss: Loss, z: Tensor, steps: int, rate: float) -> Tensor:
    """The paper's Algorithm 1. Adam treats each number apart, so a batch moves as each image would alone."""
    z = z.detach().clone()
    optimiser = torch.optim.Adam([z], rate)
    for _ in range(steps):
        z.grad = slope(loss, z)[1]
        optimiser.step()
    return z
