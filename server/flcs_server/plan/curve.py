"""A codec on a clip as a node would run it for a long time, with a key frame at a fixed interval."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flcs_model.metrics import psnr
from flcs_server.bench.codec import STILLS, Codec, Encoded
from flcs_server.bench.ours import Flcs
from flcs_server.plan.clips import Clip
from flcs_server.plan.links import Link, Load
from flcs_shared.images import Rgb

log = logging.getLogger(__name__)

_CYCLE = 8  # frames. Key frames on a one-way link and flcs's quantiser both repeat within it.
_SCORED_SHARE = 3


@dataclass(frozen=True)
class Reading:
    setting: int
    bytes: float
    psnr: float
    encode_seconds: float
    sizes: list[int]


def scored_frames(count: int) -> list[int]:
    """About a third of a clip's frames, from all over it, with each place in a cycle as often as the rest."""
    places = (range(place, count, _CYCLE) for place in range(min(count, _CYCLE)))
    most = max(count // (_CYCLE * _SCORED_SHARE), 1)
    return sorted(
        frame
        for alike in places
        for frame in alike[(alike[0] + 1) % min(len(alike), _SCORED_SHARE) :: _SCORED_SHARE][:most]
    )


class Curve:
    """Every codec is scored on the same frames. One whose frames stand alone needs to encode no others.

    Means are weighted so that key frames count once in `key_interval`, however short the clip is.
    """

    def __init__(self, codec: Codec, clip: Clip, key_interval: int) -> None:
        self.codec = codec
        self.readings: dict[int, Reading] = {}
        self._clip = clip
        self._key_interval = key_interval
        count = len(clip.frames)
        self._scored = scored_frames(count)
        self._runs: Sequence[Sequence[int]] = [self._scored]
        if codec.name not in STILLS:
            self._runs = [range(count)[at : at + key_interval] for at in range(0, count, key_interval)]
        self._coded = [frame for run in self._runs for frame in run]

    def at(self, setting: int) -> Reading:
        if setting not in self.readings:
            found = self.readings[setting] = self._measure(setting)
            log.info("%s at %d: %.0f B a frame, %.2f dB", self.codec.name, setting, found.bytes, found.psnr)
        return self.readings[setting]

    def load(self, setting: int, link: Link) -> Load:
        """The mean frame's."""
        loads = map(link.load, self.at(setting).sizes)
        return Load(*(self._mean(values, self._coded) for values in zip(*loads, strict=True)))

    def _measure(self, setting: int) -> Reading:
        frames = self._clip.frames
        encoded = [self.codec.encode([frames[n] for n in run], setting) for run in self._runs]
        sizes = [len(packet) for run in encoded for packet in run.packets]
        scores = [psnr(frames[n], rgb) for n, rgb in self._decode(encoded)]
        seconds = sum(run.cpu_seconds for run in encoded) / len(sizes)
        return Reading(
            setting, self._mean(sizes, self._coded), self._mean(scores, self._scored), seconds, sizes
        )

    def _decode(self, encoded: Sequence[Encoded]) -> Iterator[tuple[int, Rgb]]:
        codec = self.codec
        for run, coded in zip(self._runs, encoded, strict=True):
            if isinstance(codec, Flcs):  # Most of its time is reconstruction, which later frames do not need.
                unpacked = zip(run, codec.unpack(coded.packets), strict=True)
                yield from ((n, codec.reconstruct(found)) for n, found in unpacked if n in self._scored)
            else:
                decoded = zip(run, codec.decode(coded.packets, self._clip.size), strict=True)
                yield from ((n, rgb) for n, rgb in decoded if n in self._scored)

    def _mean(self, values: Sequence[float], frames: Sequence[int]) -> float:
        keys = np.array(frames) % self._key_interval == 0
        if self.codec.name in STILLS or keys.all() or not keys.any():
            return float(np.mean(values))
        weights = np.where(keys, 1 / keys.sum(), (self._key_interval - 1) / (~keys).sum())
        return float(np.average(values, weights=weights))
