"""Encode and decode a clip at one setting, and score what comes back."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from flcs_model import metrics
from flcs_server import traits
from flcs_server.bench.codec import Codec, size_of
from flcs_server.bench.results import Point
from flcs_shared.console import progress
from flcs_shared.images import Rgb


class Score(NamedTuple):
    psnr: float
    luma_psnr: float
    plant_psnr: float | None
    ssim: float
    gcc_error: float
    cover_error: float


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
    scores, decode_seconds = [], 0.0
    start = time.process_time()
    originals = progress(frames, f"Scoring {codec.name} at {setting}")
    for original, decoded in zip(originals, codec.decode(encoded.packets, size_of(frames[0])), strict=True):
        decode_seconds += time.process_time() - start
        scores.append(score(original, decoded))
        start = time.process_time()
    plant_psnrs = [s.plant_psnr for s in scores if s.plant_psnr is not None]
    return Point(
        setting=setting,
        bytes=encoded.size / len(frames),
        psnr=fmean(s.psnr for s in scores),
        luma_psnr=fmean(s.luma_psnr for s in scores),
        plant_psnr=fmean(plant_psnrs) if plant_psnrs else None,
        ssim=fmean(s.ssim for s in scores),
        gcc_error=fmean(s.gcc_error for s in scores),
        cover_error=fmean(s.cover_error for s in scores),
        encode_ms=1000 * encoded.cpu_seconds / len(frames),
        decode_ms=1000 * decode_seconds / len(frames),
    )


def mean_psnr(codec: Codec, frames: Sequence[Rgb], setting: int) -> float:
    """Only the PSNR of `measure`, for probing."""
    decoded = codec.decode(codec.encode(frames, setting).packets, size_of(frames[0]))
    return fmean(metrics.psnr(*pair) for pair in zip(frames, decoded, strict=True))
