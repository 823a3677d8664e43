"""A codec on a clip as a node would run it for a long time, with a key frame at a fixed interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from flcs_model.metrics import psnr
from flcs_server.bench.codec import Codec, Encoded
from flcs_server.bench.search import Search
from flcs_server.plan.clips import Clip
from flcs_server.plan.links import Link, Load


@dataclass(frozen=True)
class Reading:
    setting: int
    bytes: float
    psnr: float
    encode_seconds: float


class Curve:
    """Means are weighted so that key frames count once in `key_interval`, however short the clip is."""

    def __init__(self, codec: Codec, clip: Clip, key_interval: int) -> None:
        self.codec = codec
        self._clip = clip
        count = len(clip.frames)
        self._runs = [clip.frames[start : start + key_interval] for start in range(0, count, key_interval)]
        keys = np.arange(count) % key_interval == 0
        self._weights = np.where(keys, 1 / keys.sum(), (key_interval - 1) / max(count - keys.sum(), 1))
        self._encode = cache(self._encoded)
        self._search = Search(codec, clip.frames, self._measure)

    def nearest(self, decibels: float) -> Reading:
        return self._search.nearest(decibels)

    def at(self, setting: int) -> Reading:
        return self._search.add(setting)

    def load(self, setting: int, link: Link) -> Load:
        """The mean frame's. It needs no decoding."""
        loads = [link.load(size) for size in self._sizes(setting)]
        return Load(*map(self._mean, zip(*loads, strict=True)))

    def _encoded(self, setting: int) -> list[Encoded]:
        return [self.codec.encode(run, setting) for run in self._runs]

    def _sizes(self, setting: int) -> list[int]:
        return [len(packet) for run in self._encode(setting) for packet in run.packets]

    def _measure(self, setting: int) -> Reading:
        runs, frames = self._encode(setting), self._clip.frames
        decoded = (rgb for run in runs for rgb in self.codec.decode(run.packets, self._clip.size))
        quality = self._mean([psnr(*pair) for pair in zip(frames, decoded, strict=True)])
        seconds = sum(run.cpu_seconds for run in runs) / len(frames)
        return Reading(setting, self._mean(self._sizes(setting)), quality, seconds)

    def _mean(self, values: Sequence[float]) -> float:
        return float(np.average(values, weights=self._weights))
