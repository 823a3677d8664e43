"""The seam that every benchmarked codec fits, the frames that each gets, and the still-image codecs."""

import hashlib
import io
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from flcs_shared.codec.body import check_size
from flcs_shared.errors import InputError
from flcs_shared.images.files import list_images, read_image
from flcs_shared.images.resize import Rgb, Size, fit_size, fit_to_clip
from flcs_shared.terminal.console import progress, say

FLCS = "flcs"  # its last pass
FIRST_PASS = "flcs-first"  # when a second follows
OURS = (FLCS, FIRST_PASS)
STILLS = ("jpeg", "webp", "avif")
VIDEOS = ("x264", "x265", "x265-444", "svt-av1")
NAMES = (FLCS, *STILLS, *VIDEOS)


@dataclass(frozen=True)
class Encoded:
    packets: list[bytes]  # every byte that the decoder gets
    cpu_seconds: float  # of all the process's threads

    @property
    def size(self) -> int:
        return sum(map(len, self.packets))


class Codec(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> range:
        """The values of the codec's quality setting, from coarsest to finest."""

    def encode(self, frames: Sequence[Rgb], setting: int) -> Encoded: ...

    def decode(self, packets: Sequence[bytes], size: Size) -> Iterator[Rgb]: ...


def size_of(frame: Rgb) -> Size:
    return frame.shape[1], frame.shape[0]


def load_clip(folder: Path, size: Size | None, limit: int | None = None) -> list[Rgb]:
    return list(read_clip(folder, size, limit).values())


def read_clip(
    folder: Path, size: Size | None, limit: int | None = None, *, fit: bool = False
) -> dict[Path, Rgb]:
    """The first `limit` readable images, all at one size. With `fit` it keeps the first one's aspect."""
    paths = list_images(folder)
    frames: dict[Path, Rgb] = {}
    first = None
    for _, (path, rgb) in zip(progress(paths[:limit], "Reading"), readable(paths), strict=False):
        first = first or size_of(rgb)
        size = size if size and (frames or not fit) else fit_size(first, size)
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


@dataclass(frozen=True)
class Still:
    name: str
    settings: range
    options: Mapping[str, Any]

    def encode(self, frames: Sequence[Rgb], setting: int) -> Encoded:
        packets, seconds = [], 0.0
        for frame in frames:
            image, file = Image.fromarray(frame), io.BytesIO()
            start = time.process_time()
            image.save(file, self.name, quality=setting, **self.options)
            seconds += time.process_time() - start
            packets.append(file.getvalue())
        return Encoded(packets, seconds)

    def decode(self, packets: Sequence[bytes], size: Size) -> Iterator[Rgb]:
        for packet in packets:
            yield np.asarray(Image.open(io.BytesIO(packet)).convert("RGB"))


JPEG = Still("jpeg", range(1, 101), {"optimize": True})
WEBP = Still("webp", range(101), {})
AVIF = Still("avif", range(100), {"speed": 6, "max_threads": 1, "advanced": {"tune": "psnr"}})
AVIF_444 = replace(AVIF, options={**AVIF.options, "subsampling": "4:4:4"})  # often better for the PSNR of RGB
STILL_CODECS = {codec.name: codec for codec in (JPEG, WEBP, AVIF)}
