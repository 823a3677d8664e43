"""Features from a pretrained image model, from the Hugging Face hub or from a folder."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from flcs_model.classify.arrays import Matrix
from flcs_model.classify.cache import FeatureCache
from flcs_shared.console import progress, say
from flcs_shared.errors import ModelError
from flcs_shared.extras import require
from flcs_shared.images import Rgb

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_BACKBONE = "facebook/dinov2-small"

_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")  # neither code nor pickle
_RECIPE = 1  # of `_pooled`. A change to that needs a new number, and a new classifier format.
_BATCH = 8


class BackboneError(ModelError):
    """A backbone that cannot be fetched or run."""


class Backbone:
    """A vision transformer or a convolutional network that `transformers.AutoModel` loads."""

    def __init__(self, name: str) -> None:
        self._folder = Path(name) if Path(name).is_dir() else _fetch(name)
        self.name = str(self._folder.resolve()) if Path(name).is_dir() else name
        state = hashlib.sha256()
        for file in _FILES:
            if not (self._folder / file).is_file():
                raise BackboneError(f"The backbone {name} has no {file}. Give one saved by `transformers`.")
            with (self._folder / file).open("rb") as content:
                state.update(hashlib.file_digest(content, "sha256").digest())
        self.id = state.hexdigest()[:16]

    def features(self, images: Sequence[Rgb], side: int, cache: FeatureCache | None = None) -> Matrix:
        """[image, feature] of the images scaled to side x side, rounded alike with or without a cache."""
        recipe = f"{_RECIPE} {self.id} {side}"
        known = [cache.get(recipe, image) if cache else None for image in images]
        rows = {index: row for index, row in enumerate(known) if row is not None}
        todo = [index for index in range(len(images)) if index not in rows]
        for done, index in enumerate(progress(todo, "Running the backbone")):
            if index not in rows:
                batch = todo[done : done + _BATCH]
                for at, row in zip(batch, self._run([images[at] for at in batch], side), strict=True):
                    rows[at] = row
                    if cache:
                        cache.put(recipe, images[at], row)
        if cache and todo:
            cache.trim()
        return np.array([rows[index] for index in range(len(images))], np.float32)

    def _run(self, images: Sequence[Rgb], side: int) -> Matrix:
        require("server", "torch", "transformers")
        import torch

        squares = [Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in images]
        try:
            network, mean, deviation = self._network
            with torch.inference_mode():
                pixels = torch.tensor(np.stack(squares), device=network.device).float()
                inputs = ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2)
                stretch = {"interpolate_pos_encoding": True} if network.config.model_type == "vit" else {}
                layers = network(inputs, output_hidden_states=True, **stretch).hidden_states
                red, green, blue = pixels.unbind(3)
                plant = ((green > red) & (2 * green - red - blue > 20)).float()[:, None]
                grid = side // getattr(network.config, "patch_size", side)
                pooled = torch.cat([_pooled(layer, plant, grid) for layer in layers[:0:-2][:3]], 1)
        except Exception as error:  # A model of another kind fails in a way of its own.
            cause = str(error).strip().partition("\n")[0]
            raise BackboneError(
                f"Cannot run {self.name} as an image backbone ({cause}). Try {DEFAULT_BACKBONE}."
            ) from error
        rows: Matrix = pooled.half().cpu().numpy()
        return rows

    @cached_property
    def _network(self) -> tuple[Any, "Tensor", "Tensor"]:
        import torch
        from transformers import AutoModel
        from transformers.utils import logging

        logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network = AutoModel.from_pretrained(self._folder, use_safetensors=True, trust_remote_code=False)
        colour = json.loads((self._folder / "preprocessor_config.json").read_bytes())
        mean, deviation = (torch.tensor(colour[key], device=device) for key in ("image_mean", "image_std"))
        return network.to(device).float().eval(), mean, deviation


def _pooled(layer: "Tensor", plant: "Tensor", grid: int) -> "Tensor":
    """A layer's class token if it has one, its mean over the image, and its mean over what is green.

    A seedling may fill a twentieth of its picture, and the plain mean then describes the soil.
    """
    import torch
    from torch.nn import functional

    if layer.ndim == 4:  # [image, channel, down, across]
        grid, layer = layer.shape[2], layer.flatten(2).transpose(1, 2)
    tokens = functional.layer_norm(layer, layer.shape[2:])  # [image, token, channel]
    patches = tokens[:, -grid * grid :]
    weights = functional.adaptive_avg_pool2d(plant, grid).flatten(1)[..., None] + 0.01
    means = [patches.mean(1), (patches * weights).sum(1) / weights.sum(1)]
    return torch.cat([tokens[:, 0], *means] if tokens.shape[1] > grid * grid else means, 1)


def _fetch(name: str) -> Path:
    """The folder of a hub model's files. Once they are here, the network is never asked again."""
    require("server", "huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        paths = [try_to_load_from_cache(name, file) for file in _FILES]
        if not all(isinstance(path, str) for path in paths):
            say(f"Downloading the backbone {name}. This happens once.")
            paths = [hf_hub_download(name, file) for file in _FILES]
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise BackboneError(
            f"Cannot get the backbone {name} ({cause}). "
            "Check the name and the network, or give --backbone a folder that holds a copy."
        ) from error
    return Path(str(paths[-1])).parent
