"""Picks frames about as far apart as a link would take them, since close frames flatter prediction."""

import statistics
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from flcs_edge.config import Config
from flcs_edge.schedule import is_dark
from flcs_server.bench.clip import readable
from flcs_server.bench.codec import size_of
from flcs_shared.codec.encoder import check_size
from flcs_shared.errors import InputError
from flcs_shared.images.files import list_images
from flcs_shared.images.resize import Rgb, Size, fit_to_clip, resize
from flcs_shared.images.times import capture_time

_FEWEST = 4  # A folder that gives fewer is searched again with a shorter interval.
_EARLY = 0.9  # A frame serves from this share of the interval on.


@dataclass(frozen=True, eq=False)
class Clip:
    frames: list[Rgb]
    gap: float | None  # the median seconds between them, if they have times

    @property
    def size(self) -> Size:
        return size_of(self.frames[0])


class Clips:
    """Leaves out dark images, as a node does, and unreadable ones."""

    def __init__(self, folder: Path, most: int, size: Size | None) -> None:
        check_size(size)
        self._folder, self._most, self._size = folder, most, size
        self._paths = list_images(folder)
        self._unusable: set[Path] = set()
        self._time = cache(_seconds)
        self._read = cache(self._scaled)
        self._made: dict[tuple[Size, tuple[Path, ...]], Clip] = {}

    def get(self, interval: float, width: int) -> Clip:
        """Links that come to the same frames get the same clip."""
        while len(paths := self._pick(interval, width)) < min(_FEWEST, self._most) and interval:
            interval = 0.7 * interval if interval > 1 else 0
        if not paths:
            raise InputError(f"Every image in {self._folder} is dark or unreadable. Give daylight frames.")
        frames = [rgb for path in paths if (rgb := self._read(path, width)) is not None]
        first = size_of(frames[0])  # A video has one size.
        frames = [fit_to_clip(rgb, path, first, first) for path, rgb in zip(paths, frames, strict=True)]
        check_size(first)
        times = [time for path in paths if (time := self._time(path)) is not None]
        gaps = [abs(b - a) for a, b in pairwise(times)] if len(times) == len(paths) else []
        clip = Clip(frames, statistics.median(gaps) if gaps else None)
        return self._made.setdefault((clip.size, tuple(paths)), clip)

    def _pick(self, interval: float, width: int) -> list[Path]:
        picked: list[Path] = []
        last = None
        for path in self._paths:
            time = self._time(path)
            due = time is None or last is None or abs(time - last) >= _EARLY * interval
            if due and path not in self._unusable and self._read(path, width) is not None:
                picked.append(path)
                last = time
                if len(picked) == self._most:
                    break
        return picked

    def _scaled(self, path: Path, width: int) -> Rgb | None:
        for _, rgb in readable([path]):
            if not is_dark(rgb, Config.dark_below):
                width = min(width, rgb.shape[1])
                return resize(rgb, self._size or (width, max(round(rgb.shape[0] * width / rgb.shape[1]), 1)))
        self._unusable.add(path)
        return None


def _seconds(path: Path) -> float | None:
    taken = capture_time(path)
    return taken.timestamp() if taken else None
