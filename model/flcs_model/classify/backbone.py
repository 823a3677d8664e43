"""Features from a pretrained image model on the Hugging Face hub or in a folder, and their cache on disk."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image
from platformdirs import user_cache_path

from flcs_model.classify.samples import Matrix, log, progress
from flcs_shared.errors import ModelError
from flcs_shared.extras import require
from flcs_shared.images.resize import Rgb

DEFAULT_BACKBONE = "facebook/dinov2-small"
MAX_FILES = 100_000

# The only files that are read: no code, and no pickle.
_CONFIG, _COLOUR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_RECIPE = 1  # of `network`'s pooling. A change to that needs a new number, and a new classifier format.
_BATCH = 16
_CHECK_BYTES = 8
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
            "Check the name and the network, or give `backbone` a folder that holds a copy.",
            "backbone",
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
        squares = [Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in images]
        with _explained(f"Cannot run {self.name} as an image backbone", f"Try {DEFAULT_BACKBONE}."):
            return self._network(np.array(squares), side // self._config.get("patch_size", side))

    @cached_property
    def _network(self) -> Callable[[Rgb, int], Matrix]:
        from flcs_model.classify import network  # imports torch, which features in the cache do not need

        if self._timm:
            return network.from_timm(self._config, self._folder / _WEIGHTS)
        return network.from_transformers(self._folder, json.loads((self._folder / _COLOUR).read_bytes()))


_open: WeakValueDictionary[str, Backbone] = WeakValueDictionary()


def open_backbone(name: str) -> Backbone:
    """Classifiers that use the same backbone share one copy of it."""
    return _open.get(name) or _open.setdefault(name, Backbone(name))


def _fetch(name: str, file: str) -> Path:
    """A file of a hub model. Once it is here, the network is never asked again."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(path := try_to_load_from_cache(name, file), str):
        return Path(path)
    with suppress(HfHubHTTPError):  # With no network this fails at once, and a download retries for minutes.
        get_hf_file_metadata(hf_hub_url(name, file))
    if file == _WEIGHTS:
        log.info("Downloading the backbone %s. This happens once.", name)
    return Path(hf_hub_download(name, file))


@contextmanager
def _explained(what: str, remedy: str, *parameters: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client, and each kind of model, fail in ways of their own.
        cause = str(error).strip().partition("\n")[0]
        raise BackboneError(f"{what} ({cause}). {remedy}", *parameters) from error
