"""The frames that every codec gets."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from flcs_edge.pack import check_size
from flcs_server.bench.codec import size_of
from flcs_shared.errors import InputError
from flcs_shared.images import Rgb, Size, list_images, read_frame

log = logging.getLogger(__name__)


def load_clip(folder: Path, size: Size | None, limit: int | None = None) -> list[Rgb]:
    return list(read_clip(folder, size, limit).values())


def read_clip(folder: Path, size: Size | None, limit: int | None = None) -> dict[Path, Rgb]:
    """The first `limit` readable images. A video has one size, so all take that of the first."""
    paths = list_images(folder)
    frames: dict[Path, Rgb] = {}
    for path in paths:
        if len(frames) == limit:
            log.info("Using the first %d of %d images.", limit, len(paths))
            break
        try:
            frames[path] = read_frame(path, size)
            size = size_of(frames[path])
        except InputError as error:
            log.warning("Skipped: %s", error)
    if not frames:
        raise InputError(f"None of the images in {folder} can be read. Give a folder of whole images.")
    check_size(size)
    return frames


def fingerprint(frames: Sequence[Rgb]) -> str:
    digest = hashlib.sha256(repr(size_of(frames[0])).encode())
    for frame in frames:
        digest.update(frame.tobytes())
    return digest.hexdigest()[:16]
