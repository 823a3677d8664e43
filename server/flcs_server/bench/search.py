"""Find the setting at which a codec gives a PSNR, with few encodes of the whole clip.

A few frames are encoded to learn how PSNR follows the setting. Each encode of the whole clip then corrects
that estimate.
"""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from flcs_server.bench.codec import STILLS, Codec
from flcs_server.bench.measure import mean_psnr, measure
from flcs_server.bench.results import Point
from flcs_shared.images import Rgb

log = logging.getLogger(__name__)

_CLOSE_DB = 0.15
_PROBE_FRAMES = 4


class Search:
    """A codec's growing curve on one clip. A rank is a place in `codec.settings`, so PSNR rises with it."""

    def __init__(self, codec: Codec, frames: Sequence[Rgb], known: Iterable[Point] = ()) -> None:
        self._codec, self._frames = codec, frames
        self._top = len(codec.settings) - 1
        self._points = {codec.settings.index(p.setting): p for p in known if p.setting in codec.settings}
        self._probes: dict[int, float] = {}
        self._sample = frames[:_PROBE_FRAMES]
        if codec.name in STILLS:  # frames stand alone, so take them from all over, and fewer of a short clip
            stride = max(len(frames) // _PROBE_FRAMES, min(len(frames), 16))
            self._sample = frames[stride // 2 :: stride]

    @property
    def points(self) -> list[Point]:
        """From coarsest to finest."""
        return [self._points[rank] for rank in sorted(self._points)]

    def add(self, setting: int) -> Point:
        """Measure the whole clip at `setting`, unless that is done."""
        rank = self._codec.settings.index(setting)
        if rank not in self._points:
            point = self._points[rank] = measure(self._codec, self._frames, setting)
            log.info("%s at %d: %.0f B a frame, %.2f dB", self._codec.name, setting, point.bytes, point.psnr)
        return self._points[rank]

    def _find(self, target: float, first: int, last: int) -> int:
        """The rank in first..last whose estimated PSNR is nearest `target`."""
        below, above = first - 1, last + 1  # ranks estimated to lie either side of the target
        while True:
            for rank in sorted(self._probes):
                if below < rank < above:
                    below, above = (rank, above) if self._estimate(rank) < target else (below, rank)
            tried = [rank for rank in (below, above) if first <= rank <= last]
            best = min(tried, key=lambda rank: abs(self._estimate(rank) - target), default=first)
            if above - below == 1 or (tried and abs(self._estimate(best) - target) < _CLOSE_DB):
                return best
            self._probe(int(np.clip(self._guess(target), below + 1, above - 1)))

    def _guess(self, target: float) -> int:
        """Along the line through the two probes nearest the target."""
        near = sorted(self._probes, key=lambda rank: abs(self._estimate(rank) - target))[:2]
        if not near:
            return self._top // 3
        slope = 25 / self._top  # codecs cover about 25 dB
        if len(near) == 2:
            slope = max((self._estimate(near[1]) - self._estimate(near[0])) / (near[1] - near[0]), slope / 20)
        return round(near[0] + (target - self._estimate(near[0])) / slope)

    def _estimate(self, rank: int) -> float:
        measured = sorted(self._points)
        errors = [self._points[known].psnr - self._probe(known) for known in measured]
        return self._probe(rank) + (float(np.interp(rank, measured, errors)) if measured else 0)

    def _probe(self, rank: int) -> float:
        if rank not in self._probes:
            self._probes[rank] = mean_psnr(self._codec, self._sample, self._codec.settings[rank])
        return self._probes[rank]
