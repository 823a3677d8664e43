"""Backbone features on disk, by the content of the image, so that each is computed once."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from flcs_model.classify.arrays import Matrix
from flcs_shared.images import Rgb

MAX_FILES = 100_000
_CHECK_BYTES = 8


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
