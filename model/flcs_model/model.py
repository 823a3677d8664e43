"""A model: a sampler and the decoder that was trained for it, its file, and reconstruction."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcs_model import refine as refinement
from flcs_model import weights
from flcs_model.backdrop import Backdrop, Gate
from flcs_model.evidence import Evidence
from flcs_model.networks import Config, Decoder
from flcs_model.sampler import TorchSampler
from flcs_shared import archive
from flcs_shared.body import Tile
from flcs_shared.errors import InputError, ModelError
from flcs_shared.layout import BLOCK, ROWS, Grid, Pixels
from flcs_shared.sampler import Sampler
from flcs_shared.slices import tile_pixels
from flcs_shared.unpack import Measurements, Piece

MODEL_VERSION = 1
MAX_MODEL_BYTES = 200_000_000
MAX_WIDTH, MAX_DEPTH = 512, 16
STARTER = Path(__file__).with_name("starter.flcs")
_BATCH_BLOCKS = {"cpu": 1200, "cuda": 20_000}  # solved at once, which bounds memory whatever the frame size


class Model:
    def __init__(
        self, sampler: Sampler, decoder: Decoder, device: str | None = "cpu", backdrop: Backdrop | None = None
    ) -> None:
        """With no `device`, it runs on CUDA when there is one."""
        self.sampler = sampler
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.decoder: Decoder = decoder.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.phi = TorchSampler(sampler.phi).to(self.device)
        self.backdrop = backdrop and Backdrop(backdrop.image, backdrop.gate.to(self.device))

    @cached_property
    def id(self) -> str:
        return archive.digest(self._arrays())

    def to_bytes(self) -> bytes:
        return archive.pack(self._arrays())

    def _arrays(self) -> archive.Arrays:
        config = self.decoder.config
        arrays = {
            "model.version": np.array(MODEL_VERSION, np.int16),
            "model.shape": np.array([config.widths, config.depths], np.int16),
            **{f"sampler.{name}": array for name, array in self.sampler.arrays.items()},
            **weights.to_arrays(self.decoder, "decoder"),
        }
        if self.backdrop:
            arrays |= {"model.backdrop": self.backdrop.image, **weights.to_arrays(self.backdrop.gate, "gate")}
        return arrays

    @classmethod
    def from_bytes(cls, data: bytes, device: str | None = None) -> "Model":
        arrays = archive.unpack(data, limit=MAX_MODEL_BYTES, what="model")
        if "model.version" not in arrays:
            raise ModelError("this is not a model; give the .flcs file that `flcs-server train` wrote")
        if arrays["model.version"].tolist() != MODEL_VERSION:
            raise ModelError("this model comes from a newer flcs; upgrade flcs")
        parts: dict[str, archive.Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            part, _, rest = name.partition(".")
            parts[part][rest] = array
        try:
            widths, depths = parts["model"]["shape"].tolist()
            if not (0 < min(widths) <= max(widths) <= MAX_WIDTH and max(depths) <= MAX_DEPTH):
                raise ValueError("its size is out of range")
            decoder = weights.from_arrays(
                lambda: Decoder(Config(tuple(widths), tuple(depths))), parts["decoder"]
            )
            backdrop = None
            if (image := parts["model"].get("backdrop")) is not None:
                backdrop = Backdrop(image.astype(np.uint8), weights.from_arrays(Gate, parts["gate"]))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ModelError(
                "the model's decoder is damaged or does not match its stated shape; train it again"
            ) from error
        return cls(Sampler(parts["sampler"]), decoder, device, backdrop)

    def rows_at(self, rate: float) -> Tensor:
        """The rows of Phi that make at most `rate` measurements for each value of an image."""
        count = min(int(rate * 3 * BLOCK * BLOCK + 1e-9), ROWS)
        if count < 1:
            raise InputError(
                f"--rate must be at least {1 / (3 * BLOCK * BLOCK):.4f}, one measurement a block"
            )
        return torch.from_numpy(self.sampler.order[:count]).to(self.device)

    def reconstruct(self, frames: Sequence[Measurements], refine: int | None = None) -> list[Pixels]:
        """RGB images, after `refine` steps of refinement. By default, a slice is refined if that helps."""
        if refine is not None and refine < 0:
            raise InputError(f"--refine must be 0 or more, not {refine}")
        images = [np.empty((frame.height, frame.width, 3), np.uint8) for frame in frames]
        alike: dict[Grid, list[tuple[Piece, Tile, Pixels]]] = defaultdict(list)
        for frame, image in zip(frames, images, strict=True):
            if frame.format.sampler_id != self.sampler.id:
                raise ModelError(f"the frame needs sampler {frame.format.sampler_id}, not {self.sampler.id}")
            for piece, tile in zip(frame.pieces, frame.format.tiles, strict=True):
                alike[tile.grid].append((piece, tile, image))
        for grid, jobs in alike.items():
            count = max(_BATCH_BLOCKS.get(self.device.type, 1) // (grid[0] * grid[1]), 1)
            for start in range(0, len(jobs), count):
                batch = jobs[start : start + count]
                evidence = Evidence.of([piece for piece, _, _ in batch], grid, self.device)
                rebuilt = self.solve(evidence, refine)
                for index, (_, tile, image) in enumerate(batch):
                    if self.backdrop and self.backdrop.image.shape == image.shape:
                        known, scale = tile_pixels(self.backdrop.image, tile), evidence.scale()[index]
                        rebuilt[index] = self.recall(rebuilt[index], known, scale)
                for pixels, (_, tile, image) in zip(to_pixels(rebuilt), batch, strict=True):
                    tile.paste(pixels, image)
        return images

    @torch.no_grad()
    def recall(self, image: Tensor, known: Pixels, scale: Tensor) -> Tensor:
        """One image with faint detail restored from `known`, the same part of the backdrop."""
        assert self.backdrop
        pair = torch.cat([image[None], from_pixels(known[None]).to(self.device)])
        frame, backdrop = functional.pixel_unshuffle(pair, 2).contiguous().chunk(2)
        return image + functional.pixel_shuffle(self.backdrop.gate(frame, backdrop, scale[None]), 2)[0]

    @torch.no_grad()
    def solve(self, evidence: Evidence, refine: int | None = None) -> Tensor:
        """Images [batch, 3, height, width], less 128."""
        planes, picture, scale = evidence.planes(self.phi)
        linear = self.phi.squares(picture)
        with torch.autocast("cuda", torch.float16, enabled=self.device.type == "cuda"):
            z = self.decoder.solver(planes.contiguous(memory_format=torch.channels_last))
            correction = self.decoder.rebuilder(z)
        correction = correction.float() * scale
        image = functional.pixel_shuffle(linear + correction, 2)
        if refine is None:
            steps = refinement.default_steps(self.phi, evidence, image, correction)
        else:
            steps = torch.full((len(image),), refine, device=self.device)
        if not steps.any():
            return image

        def rebuild(z: Tensor) -> Tensor:
            return functional.pixel_shuffle(linear + self.decoder.rebuilder(z) * scale, 2)

        return rebuild(refinement.refine(self.phi, evidence, rebuild, z.float(), steps))


def to_pixels(images: Tensor) -> Pixels:
    """[batch, 3, height, width] less 128 -> uint8 [batch, height, width, 3]."""
    return (images + 128).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def from_pixels(pixels: Pixels) -> Tensor:
    return torch.tensor(pixels).permute(0, 3, 1, 2).float() - 128


def load_model(path: Path | None = None, device: str | None = None) -> Model:
    """The model in a .flcs file, or the starter."""
    path = path or STARTER
    data = archive.read_file(path, limit=MAX_MODEL_BYTES, what="model")
    try:
        return Model.from_bytes(data, device)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
