"""Features from a pretrained image model on the Hugging Face hub or in a folder, and their cache on disk."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image
from platformdirs import user_cache_path

from flcs_model.classify.arrays import Matrix
from flcs_shared.errors import ModelError
from flcs_shared.extras import require
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.console import progress, say

if TYPE_CHECKING:
    from torch import Tensor


MAX_FILES = 100_000
_CHECK_BYTES = 8

DEFAULT_BACKBONE = "facebook/dinov2-small"

# The only files that are read: no code, and no pickle.
_CONFIG, _COLOUR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_RECIPE = 1  # of `_pooled`. A change to that needs a new number, and a new classifier format.
_BATCH = 16
_TINY_SIDE, _LEAST_SIDE, _MOST_SIDE = 84, 112, 224
_TINY_PIXELS = 32 * 32


class FeatureCache:
    """A file an image. One that is lost, cut short or cannot be written only costs the time again."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or user_cache_path("flcs") / "features"
        self._trimmed = False

    def get(self, recipe: str, image: Rgb) -> Matrix | None:
        with suppress(OSError):
            data = self._path(recipe, image).read_bytes()
            if data[:_CHECK_BYTES] == _check(data[_CHECK_BYTES:]):
                return np.frombuffer(data, "<f2", offset=_CHECK_BYTES)
        return None

    def put(self, recipe: str, image: Rgb, features: Matrix) -> None:
        data = features.astype("<f2").tobytes()
        if not self._trimmed:
            self._trimmed = True
            self._trim()
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path(recipe, image).write_bytes(_check(data) + data)

    def _trim(self) -> None:
        """Delete the oldest files past MAX_FILES."""
        with suppress(OSError):
            entries = list(os.scandir(self._folder))
            if len(entries) > MAX_FILES:
                for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime)[:-MAX_FILES]:
                    Path(entry).unlink()

    def _path(self, recipe: str, image: Rgb) -> Path:
        key = hashlib.sha256(f"{recipe} {image.shape}".encode() + image.tobytes())
        return self._folder / key.hexdigest()[:32]


def _check(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_CHECK_BYTES]


class BackboneError(ModelError):
    """A backbone that cannot be fetched or run."""


class Backbone:
    """A vision transformer or convolutional network that `transformers` loads, or a ResNet saved by timm."""

    def __init__(self, name: str) -> None:
        local = Path(name).is_dir()
        self.name = str(Path(name).resolve()) if local else name
        with _explained(
            f"Cannot get the backbone {name}",
            "Check the name and the network, or give --backbone a folder that holds a copy.",
        ):
            find = Path(name).joinpath if local else lambda file: _fetch(name, file)
            self._config = json.loads(find(_CONFIG).read_bytes())
            self._timm = "pretrained_cfg" in self._config
            paths = [find(file) for file in (_CONFIG, _COLOUR, _WEIGHTS) if file != _COLOUR or not self._timm]
            self._folder, state = paths[-1].parent, hashlib.sha256()
            for path in paths:
                with path.open("rb") as content:
                    state.update(hashlib.file_digest(content, "sha256").digest())
        self.id = state.hexdigest()[:16]

    def side_for(self, pixels: float) -> int:
        """The side at which to see images of that area. More than they hold would only cost time."""
        patch = int(self._config.get("patch_size", 32))
        side: float = min(max(pixels**0.5, _TINY_SIDE if pixels <= _TINY_PIXELS else _LEAST_SIDE), _MOST_SIDE)
        return _MOST_SIDE if self._timm else round(side / patch) * patch

    def features(self, images: Sequence[Rgb], side: int, cache: FeatureCache | None = None) -> Matrix:
        """[image, feature] of the images scaled to side x side, rounded alike with or without a cache."""
        recipe = f"{_RECIPE} {self.id} {side}"
        rows: dict[int, Matrix] = {}
        todo: dict[int, Rgb] = {}
        for index, image in enumerate(progress(images, "Running the backbone")):
            if cache and (known := cache.get(recipe, image)) is not None:
                rows[index] = known
            else:
                todo[index] = image
            if todo and (len(todo) == _BATCH or index == len(images) - 1):
                for at, row in zip(todo, self._run(list(todo.values()), side), strict=True):
                    rows[at] = row
                    if cache:
                        cache.put(recipe, todo[at], row)
                todo.clear()
        return np.array([rows[index] for index in range(len(images))], np.float32)

    def _run(self, images: Sequence[Rgb], side: int) -> Matrix:
        require("server", "torch", "transformers")
        import torch

        squares = [Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in images]
        explained = _explained(f"Cannot run {self.name} as an image backbone", f"Try {DEFAULT_BACKBONE}.")
        with explained, torch.inference_mode():
            network, mean, deviation = self._network
            pixels = torch.tensor(np.array(squares), device=mean.device).float()
            layers = network(((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2))
            red, green, blue = pixels.unbind(3)
            plant = ((green > red) & (2 * green - red - blue > 20)).float()[:, None]
            grid = side // self._config.get("patch_size", side)
            stride = 1 if layers[-1].ndim == 4 else 2  # the last three stages, or every other block
            pooled = torch.cat([_pooled(layer, plant, grid) for layer in layers[::-stride][:3]], 1)
        rows: Matrix = pooled.half().cpu().numpy()
        return rows

    @cached_property
    def _network(self) -> tuple[Callable[["Tensor"], Sequence["Tensor"]], "Tensor", "Tensor"]:
        """What gives the layers' outputs, and the mean and deviation of the colours that it expects."""
        import torch

        from flcs_model.model import choose_device

        device = str(choose_device(None))
        if self._timm:
            colour, keys = self._config["pretrained_cfg"], ("mean", "std")
        else:
            colour, keys = json.loads((self._folder / _COLOUR).read_bytes()), ("image_mean", "image_std")
        mean, deviation = (torch.tensor(colour[key], device=device) for key in keys)
        return (self._resnet if self._timm else self._transformers)(device), mean, deviation

    def _resnet(self, device: str) -> Callable[["Tensor"], Sequence["Tensor"]]:
        from safetensors.torch import load_file

        from flcs_model.classify import resnet

        if self._config["architecture"] not in resnet.ARCHITECTURES:
            raise ValueError(f"of timm's models, only {', '.join(resnet.ARCHITECTURES)} are known")
        weights = load_file(self._folder / _WEIGHTS, device)
        return lambda inputs: resnet.stages(weights, inputs)

    def _transformers(self, device: str) -> Callable[["Tensor"], Sequence["Tensor"]]:
        from transformers import AutoModel
        from transformers.utils import logging

        logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        network = AutoModel.from_pretrained(self._folder, use_safetensors=True, trust_remote_code=False)
        network = network.to(device).float().eval()
        stretch = {"interpolate_pos_encoding": True} if network.config.model_type == "vit" else {}
        return lambda inputs: network(inputs, output_hidden_states=True, **stretch).hidden_states[1:]


_open: WeakValueDictionary[str, Backbone] = WeakValueDictionary()


def open_backbone(name: str) -> Backbone:
    """Classifiers that use the same backbone share one copy of it."""
    return _open.get(name) or _open.setdefault(name, Backbone(name))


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


def _fetch(name: str, file: str) -> Path:
    """A file of a hub model. Once it is here, the network is never asked again."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(path := try_to_load_from_cache(name, file), str):
        return Path(path)
    with suppress(HfHubHTTPError):  # With no network this fails at once, and a download retries for minutes.
        get_hf_file_metadata(hf_hub_url(name, file))
    if file == _WEIGHTS:
        say(f"Downloading the backbone {name}. This happens once.")
    return Path(hf_hub_download(name, file))


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client, and each kind of model, fail in ways of their own.
        cause = str(error).strip().partition("\n")[0]
        raise BackboneError(f"{what} ({cause}). {remedy}") from error
