"""The seam that every benchmarked codec fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from flcs_shared.images.resize import Rgb, Size

FLCS = "flcs"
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
