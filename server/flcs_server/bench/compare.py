"""Curves and their comparison. Points are joined by lines in log bytes, and nothing is extrapolated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from flcs_server.bench.codec import FLCS, OURS, VIDEOS

Span: TypeAlias = tuple[float, float]

PSNR_RANGE: Span = (29.0, 33.0)
MIN_SHARED_DB = 0.5  # less than this in common is no ground for a comparison
PLANT_PEER = "x265"
_STEPS = 200


@dataclass(frozen=True)
class Point:
    """One codec at one setting. Every figure is a mean over the frames."""

    setting: int
    bytes: float
    psnr: float
    luma_psnr: float
    plant_psnr: float | None  # None when no frame shows a plant
    ssim: float
    gcc_error: float
    cover_error: float  # in percentage points
    encode_ms: float
    decode_ms: float


@dataclass
class Results:
    frames: int
    width: int
    height: int
    fingerprint: str  # of the frames' pixels
    model: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    reused: list[str] = field(default_factory=list)  # codecs whose points, and so times, are an earlier run's
    curves: dict[str, list[Point]] = field(default_factory=dict)


@dataclass(frozen=True)
class Ratio:
    """A peer's bytes over ours at equal PSNR, from `low` to `high` dB. Above 1, flcs is smaller."""

    ratio: float  # exp of the mean log ratio
    worst: float  # the lowest ratio in the range
    low: float
    high: float
    overlap: str  # with 29-33 dB: "full", "partial", or "outside"


@dataclass(frozen=True)
class EqualBytes:
    """Ours minus a peer's at equal bytes, as means over log bytes. Above 0, flcs is better."""

    plant_psnr: float | None
    ssim: float
    low_bytes: float
    high_bytes: float


@dataclass(frozen=True)
class Comparison:
    ratios: dict[str, Ratio | None]  # None: the two curves share no range
    best_video: str | None
    x265_at_equal_bytes: EqualBytes | None


def compare(results: Results, which: str = FLCS) -> Comparison | None:
    """One of flcs's curves against each peer. None if it was not measured."""
    ours = results.curves.get(which)
    if not ours:
        return None
    ratios = {name: byte_ratio(ours, curve) for name, curve in results.curves.items() if name not in OURS}
    videos = {name: found.ratio for name, found in ratios.items() if found and name in VIDEOS}
    plant_peer = results.curves.get(PLANT_PEER)
    return Comparison(
        ratios,
        min(videos, key=videos.__getitem__, default=None),
        at_equal_bytes(ours, plant_peer) if plant_peer else None,
    )


def byte_ratio(ours: Sequence[Point], peer: Sequence[Point]) -> Ratio | None:
    ours, peer = frontier(ours), frontier(peer)
    shared = _intersect(psnr_span(ours), psnr_span(peer))
    low, high = _intersect(shared, PSNR_RANGE)
    overlap = "full" if (low, high) == PSNR_RANGE else "partial"
    if high - low < MIN_SHARED_DB:
        (low, high), overlap = shared, "outside"
        if high - low < MIN_SHARED_DB:
            return None
    grid = _midpoints(low, high)
    logs = _log_bytes(peer, grid) - _log_bytes(ours, grid)
    return Ratio(math.exp(logs.mean()), math.exp(logs.min()), low, high, overlap)


def at_equal_bytes(ours: Sequence[Point], peer: Sequence[Point]) -> EqualBytes | None:
    """Over the sizes that both curves reach, and of those the ones where the peer is at 29-33 dB, if any."""
    ours, peer = frontier(ours), frontier(peer)
    sizes = [np.log([point.bytes for point in curve]) for curve in (ours, peer)]
    shared = _intersect((sizes[0][0], sizes[0][-1]), (sizes[1][0], sizes[1][-1]))
    usual = _log_bytes(peer, np.array(PSNR_RANGE))
    low, high = _intersect(shared, (usual[0], usual[1]))
    if high <= low:
        low, high = shared
    if high <= low:
        return None

    def gain(figure: str) -> float:
        mine, theirs = (
            np.interp(_midpoints(low, high), size, [getattr(point, figure) for point in curve])
            for size, curve in zip(sizes, (ours, peer), strict=True)
        )
        return float(np.mean(mine - theirs))

    plant_psnr = None if ours[0].plant_psnr is None else gain("plant_psnr")
    return EqualBytes(plant_psnr, gain("ssim"), math.exp(low), math.exp(high))


def at_psnr(curve: Sequence[Point], psnr: float, figure: str) -> float | None:
    """A field of `Point` where the curve passes `psnr`, or None if it does not."""
    curve = frontier(curve)
    values = [getattr(point, figure) for point in curve]
    if None in values or not curve[0].psnr <= psnr <= curve[-1].psnr:
        return None
    if figure == "bytes":
        return math.exp(_log_bytes(curve, np.array([psnr]))[0])
    return float(np.interp(psnr, [point.psnr for point in curve], values))


def frontier(curve: Sequence[Point]) -> list[Point]:
    """The points that no other beats in both bytes and PSNR, from small to large."""
    best: list[Point] = []
    for point in sorted(curve, key=lambda point: (point.bytes, -point.psnr)):
        if not best or point.psnr > best[-1].psnr:
            best.append(point)
    return best


def psnr_span(curve: Sequence[Point]) -> Span:
    return min(point.psnr for point in curve), max(point.psnr for point in curve)


def _intersect(first: Span, second: Span) -> Span:
    return max(first[0], second[0]), min(first[1], second[1])


def _midpoints(low: float, high: float) -> NDArray[np.float64]:
    return low + (high - low) * (np.arange(_STEPS, dtype=np.float64) + 0.5) / _STEPS


def _log_bytes(curve: Sequence[Point], psnrs: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.interp(psnrs, [p.psnr for p in curve], np.log([p.bytes for p in curve])))
