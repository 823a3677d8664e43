"""The whole benchmark: measures every chosen codec's curve on a clip, and writes the report's files."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from flcs_server.bench import report
from flcs_server.bench.codec import FIRST_PASS, FLCS, OURS, STILL_CODECS, Codec, fingerprint, size_of
from flcs_server.bench.compare import PSNR_RANGE, Point, Results, Span, byte_ratio, frontier, psnr_span
from flcs_server.bench.contact_sheet import side_by_side
from flcs_server.bench.ours import Flcs
from flcs_server.bench.sweep import Sweep, one_thread, point_of
from flcs_server.bench.video import VIDEO_CODECS
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.errors import InputError
from flcs_shared.images.files import write_png
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.files import filling

PEERS: Mapping[str, Codec] = {**STILL_CODECS, **VIDEO_CODECS}
_SECOND_GAIN_DB = 0.6  # about what the second pass adds


def benchmark(
    frames: Sequence[Rgb],
    out: Path,
    ours: Flcs | None,
    peers: Sequence[str],
    *,
    qualities: Sequence[int] = (),
    earlier: Path | None = None,
    pictures: bool = True,
) -> Results:
    """Measure, and write the report to `out`. The JSON is saved after each codec, so Ctrl-C loses little."""
    results = start_results(frames, ours.model.id if ours else None)
    if earlier:
        reuse_peers(results, earlier, peers)
    with filling(out):
        if ours:
            measure_ours(results, ours, frames, qualities)
        for name in peers:
            (out / "results.json").write_text(report.to_json(results))
            measure_peer(results, name, frames)
        results.curves = {name: results.curves[name] for name in (*OURS, *peers) if name in results.curves}
        (out / "results.json").write_text(report.to_json(results))
        (out / "table.txt").write_text(report.render(results) + "\n")
        if pictures:
            report.save_curves(results, out / "curves.png")
            codecs = [PEERS[name] for name in peers]
            if ours:
                sheet = side_by_side(frames, ours, DEFAULT_QUALITY, codecs)
            else:
                curve = frontier(results.curves[peers[-1]])
                sheet = side_by_side(frames, codecs[-1], curve[len(curve) // 2].setting, codecs[:-1])
            write_png(out / "crops.png", sheet)
    return results


def start_results(frames: Sequence[Rgb], model: str | None = None) -> Results:
    versions = {package: version(package) for package in ("flcs", "Pillow", "av")}
    return Results(len(frames), *size_of(frames[0]), fingerprint(frames), model, versions)


def reuse_peers(results: Results, path: Path, names: Sequence[str]) -> None:
    """Take the named peers' curves from an earlier run, which must have had the very same pixels."""
    earlier = report.load_results(path)
    if earlier.fingerprint != results.fingerprint:
        raise InputError(
            f"{path} was measured on other frames ({earlier.frames} of {earlier.width}x{earlier.height}; "
            f"these are {results.frames} of {results.width}x{results.height}). "
            "Give the same folder, --size and --frames, or leave out --peers."
        )
    results.reused = [name for name in names if name != FLCS and earlier.curves.get(name)]
    results.curves.update({name: earlier.curves[name] for name in results.reused})


class _TwoPasses(Sweep):
    """A sweep of the first pass, which is quick to probe, that also scores the second at each setting."""

    def __init__(self, ours: Flcs, frames: Sequence[Rgb]) -> None:
        self._passes = replace(ours, name=FIRST_PASS, second=False), ours
        super().__init__(self._passes[0], frames)
        self.seconds: dict[int, Point] = {}

    def cover(self, span: Span = PSNR_RANGE) -> None:
        super().cover((span[0] - _SECOND_GAIN_DB, span[1]))
        first = self.points[0]
        self.bracket(span[0] - self.seconds[first.setting].psnr + first.psnr)

    def _measure(self, setting: int) -> Point:
        encoded, start = self._passes[0].encode(self._frames, setting), time.process_time()
        unpacked = list(self._passes[0].unpack(encoded.packets))
        spent = time.process_time() - start
        first, self.seconds[setting] = (
            point_of(codec.name, setting, self._frames, encoded, codec.images(unpacked), spent)
            for codec in self._passes
        )
        return first


def measure_ours(results: Results, ours: Flcs, frames: Sequence[Rgb], qualities: Sequence[int] = ()) -> None:
    """Add a curve for each of flcs's passes: at `qualities`, or else at ones chosen like a peer's."""
    sweep = _TwoPasses(ours, frames) if ours.second else Sweep(ours, frames)
    with one_thread():
        for quality in qualities:
            sweep.add(quality)
        if not qualities:
            sweep.cover()
    results.curves[FLCS] = sweep.points
    if isinstance(sweep, _TwoPasses):
        results.curves |= {FLCS: [sweep.seconds[p.setting] for p in sweep.points], FIRST_PASS: sweep.points}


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
