"""Measures a codec on a clip, at settings chosen so that few encodes span a range of PSNR.

A few frames are encoded to learn how PSNR follows the setting. Each encode of the whole clip then corrects
that estimate, so the inner points are measured first and the ends, which must not fall short, last.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from flcs_model import metrics
from flcs_server.bench.codec import STILLS, Codec, Encoded, size_of
from flcs_server.bench.compare import PSNR_RANGE, Point, Span
from flcs_server.crop import traits
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.console import progress

log = logging.getLogger(__name__)

MIN_POINTS = 4
MAX_GAP_DB = 2.2  # between neighbouring points, so that a straight line joins them well
_MARGIN_DB = 0.35  # the ends aim this far outside the range
_CLOSE_DB = 0.15
_PROBE_FRAMES = 4
_MAX_POINTS = 12


class Score(NamedTuple):
    psnr: float
    luma_psnr: float
    plant_psnr: float | None
    ssim: float
    gcc_error: float
    cover_error: float


@contextmanager
def one_thread() -> Iterator[None]:
    """Stop BLAS and OpenCV from starting threads, whose idle spinning would count as a codec's CPU time."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        cv2.setNumThreads(before)


def score(original: Rgb, decoded: Rgb) -> Score:
    plants = traits.canopy_mask(original)
    return Score(
        psnr=metrics.psnr(original, decoded),
        luma_psnr=metrics.luma_psnr(original, decoded),
        plant_psnr=metrics.psnr(original, decoded, plants) if plants.any() else None,
        ssim=metrics.ssim(original, decoded),
        gcc_error=abs(traits.chromatic(decoded).gcc - traits.chromatic(original).gcc),
        cover_error=100 * abs(traits.canopy_cover(decoded) - float(plants.mean())),
    )


def measure(codec: Codec, frames: Sequence[Rgb], setting: int) -> Point:
    encoded = codec.encode(frames, setting)
    return point_of(codec.name, setting, frames, encoded, codec.decode(encoded.packets, size_of(frames[0])))


def point_of(
    name: str, setting: int, frames: Sequence[Rgb], encoded: Encoded, images: Iterator[Rgb], spent: float = 0
) -> Point:
    """Scores `images`, and times their making. `spent` is the CPU seconds of decoding that came before."""
    scores, decode_seconds = [], spent
    start = time.process_time()
    for original, decoded in zip(progress(frames, f"Scoring {name} at {setting}"), images, strict=True):
        decode_seconds += time.process_time() - start
        scores.append(score(original, decoded))
        start = time.process_time()
    means: dict[str, Any] = dict(zip(Score._fields, map(_mean, zip(*scores, strict=True)), strict=True))
    encode_ms, decode_ms = (1000 * seconds / len(frames) for seconds in (encoded.cpu_seconds, decode_seconds))
    return Point(setting, encoded.size / len(frames), **means, encode_ms=encode_ms, decode_ms=decode_ms)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mean_psnr(codec: Codec, frames: Sequence[Rgb], setting: int) -> float:
    """Only the PSNR of `measure`, for probing."""
    decoded = codec.decode(codec.encode(frames, setting).packets, size_of(frames[0]))
    return fmean(metrics.psnr(*pair) for pair in zip(frames, decoded, strict=True))


class Sweep:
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

    def add(self, setting: int) -> None:
        """Measure the whole clip at `setting`, unless that is done."""
        rank = self._codec.settings.index(setting)
        if rank not in self._points:
            point = self._points[rank] = self._measure(setting)
            log.info("%s at %d: %.0f B a frame, %.2f dB", self._codec.name, setting, point.bytes, point.psnr)

    def cover(self, span: Span = PSNR_RANGE) -> None:
        """Add points until they span `span`, or as wide a range next to it if the codec cannot reach it."""
        limit = len(self._points) + _MAX_POINTS
        while len(self._points) < limit and (rank := self._next(span)) is not None:
            self.add(self._codec.settings[rank])

    def bracket(self, psnr: float) -> None:
        """Add points until there is one on each side of `psnr`, or the codec can go no further."""
        if not self._points:
            self.add(self._codec.settings[self._find(psnr, 0, self._top)])
        while self.points[-1].psnr < psnr and (rank := max(self._points)) < self._top:
            self.add(self._codec.settings[self._find(psnr + _MARGIN_DB, rank + 1, self._top)])
        while self.points[0].psnr > psnr and (rank := min(self._points)) > 0:
            self.add(self._codec.settings[self._find(psnr - _MARGIN_DB, 0, rank - 1)])

    def _measure(self, setting: int) -> Point:
        return measure(self._codec, self._frames, setting)

    def _next(self, span: Span) -> int | None:
        low, high = self._within_reach(span)
        ranks = sorted(self._points)
        psnrs = [self._points[rank].psnr for rank in ranks]
        if not ranks:
            return self._find(low + 0.3 * (high - low), 0, self._top)
        if max(psnrs) < high and ranks[-1] < self._top:
            inner = high - 0.3 * (high - low)
            target = inner if len(ranks) == 1 and psnrs[0] < inner - 0.6 else high + _MARGIN_DB
            return self._find(target, ranks[-1] + 1, self._top)
        if min(psnrs) > low and ranks[0] > 0:
            return self._find(low - _MARGIN_DB, 0, ranks[0] - 1)
        gaps = [
            (psnrs[i + 1] - psnrs[i], i)
            for i in range(len(ranks) - 1)
            if ranks[i + 1] - ranks[i] > 1 and psnrs[i + 1] > low and psnrs[i] < high
        ]
        if gaps and (len(ranks) < MIN_POINTS or max(gaps)[0] > MAX_GAP_DB):
            i = max(gaps)[1]
            return self._find((psnrs[i] + psnrs[i + 1]) / 2, ranks[i] + 1, ranks[i + 1] - 1)
        if len(ranks) < MIN_POINTS:  # the settings are too far apart, or PSNR does not follow them
            free = (rank for rank in range(self._top + 1) if rank not in self._points)
            return min(free, key=lambda rank: abs(rank - ranks[0]), default=None)
        return None

    def _within_reach(self, span: Span) -> Span:
        low, high = span
        if 0 in self._points and (coarsest := self._points[0].psnr) > high - 2:
            return coarsest, coarsest + high - low
        if self._top in self._points and (finest := self._points[self._top].psnr) < low + 2:
            return finest - (high - low), finest
        return span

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
