"""Measure every chosen codec's curve on a clip."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import cv2
from threadpoolctl import threadpool_limits

from flcs_server.bench.clip import fingerprint
from flcs_server.bench.codec import FLCS, Codec, size_of
from flcs_server.bench.compare import PSNR_RANGE, byte_ratio, compare, psnr_span
from flcs_server.bench.results import Results, load_results
from flcs_server.bench.stills import STILL_CODECS
from flcs_server.bench.sweep import Sweep
from flcs_server.bench.video import VIDEO_CODECS
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb

PEERS: Mapping[str, Codec] = {**STILL_CODECS, **VIDEO_CODECS}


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


def start_results(frames: Sequence[Rgb], model: str | None = None) -> Results:
    versions = {package: version(package) for package in ("flcs", "Pillow", "av")}
    return Results(len(frames), *size_of(frames[0]), fingerprint(frames), model, versions)


def reuse_peers(results: Results, path: Path, names: Sequence[str]) -> None:
    """Take the named peers' curves from an earlier run, which must have had the very same pixels."""
    earlier = load_results(path)
    if earlier.fingerprint != results.fingerprint:
        raise InputError(
            f"{path} was measured on other frames ({earlier.frames} of {earlier.width}x{earlier.height}; "
            f"these are {results.frames} of {results.width}x{results.height}). "
            "Give the same folder, --size and --frames, or leave out --peers."
        )
    results.reused = [name for name in names if name != FLCS and earlier.curves.get(name)]
    results.curves.update({name: earlier.curves[name] for name in results.reused})


def measure_ours(results: Results, ours: Codec, frames: Sequence[Rgb], qualities: Sequence[int] = ()) -> None:
    """Add flcs's curve: at `qualities`, or else at ones chosen like a peer's."""
    sweep = Sweep(ours, frames)
    with one_thread():
        for quality in qualities:
            sweep.add(quality)
        if not qualities:
            sweep.cover()
    results.curves[FLCS] = sweep.points


def measure_peer(results: Results, name: str, frames: Sequence[Rgb]) -> None:
    """Add a peer's curve, or complete a reused one. On a scene outside 29-33 dB it follows flcs there."""
    sweep = Sweep(PEERS[name], frames, results.curves.get(name, ()))
    ours = results.curves.get(FLCS, [])
    with one_thread():
        sweep.cover(PSNR_RANGE)
        if len(ours) > 1:
            found = byte_ratio(ours, sweep.points)
            if found is None or found.overlap == "outside":
                sweep.cover(psnr_span(ours))
    results.curves[name] = sweep.points


def to_json(results: Results) -> str:
    comparison = compare(results)
    return json.dumps({**results.to_dict(), "comparison": comparison and asdict(comparison)}, indent=1)
