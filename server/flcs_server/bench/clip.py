"""The frames that every codec gets."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from flcs_server.bench.codec import size_of
from flcs_shared.codec.encoder import check_size
from flcs_shared.errors import InputError
from flcs_shared.images.files import list_images, read_image
from flcs_shared.images.resize import Rgb, Size, default_size, fit_to_clip
from flcs_shared.terminal.console import progress, say


def load_clip(folder: Path, size: Size | None, limit: int | None = None) -> list[Rgb]:
    return list(read_clip(folder, size, limit).values())


def read_clip(folder: Path, size: Size | None, limit: int | None = None) -> dict[Path, Rgb]:
    """The first `limit` readable images. A video has one size, so all take that of the first."""
    paths = list_images(folder)
    frames: dict[Path, Rgb] = {}
    first = None
    for _, (path, rgb) in zip(progress(paths[:limit], "Reading"), readable(paths), strict=False):
        first = first or size_of(rgb)
        size = size or default_size(*first)
        frames[path] = fit_to_clip(rgb, path, first, size)
    if len(frames) == limit and paths[-1] not in frames:
        say(f"Using the first {limit} of {len(paths)} images.")
    if not frames:
        raise InputError(f"None of the images in {folder} can be read. Give a folder of whole images.")
    check_size(size)
    return frames


def readable(paths: Sequence[Path]) -> Iterator[tuple[Path, Rgb]]:
    """Each image that can be read, with a message for each of the others."""
    for path in paths:
        try:
            yield path, read_image(path)
        except InputError as error:
            say(f"Skipped: {error}")


def fingerprint(frames: Sequence[Rgb]) -> str:
    digest = hashlib.sha256(repr(size_of(frames[0])).encode())
    for frame in frames:
        digest.update(frame.tobytes())
    return digest.hexdigest()[:16]
