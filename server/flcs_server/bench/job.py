"""The whole benchmark of a folder, from its frames to the files of the report."""

from collections.abc import Sequence
from pathlib import Path

from flcs_server.bench import contact_sheet, plots, run, table
from flcs_server.bench.codec import FLCS
from flcs_server.bench.compare import frontier
from flcs_server.bench.ours import Flcs
from flcs_server.bench.results import Results
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.images.files import write_png
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.files import filling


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
    results = run.start_results(frames, ours.model.id if ours else None)
    if earlier:
        run.reuse_peers(results, earlier, peers)
    with filling(out):
        if ours:
            run.measure_ours(results, ours, frames, qualities)
        for name in peers:
            (out / "results.json").write_text(run.to_json(results))
            run.measure_peer(results, name, frames)
        results.curves = {name: results.curves[name] for name in (FLCS, *peers) if name in results.curves}
        (out / "results.json").write_text(run.to_json(results))
        (out / "table.txt").write_text(table.render(results) + "\n")
        if pictures:
            plots.save_curves(results, out / "curves.png")
            codecs = [run.PEERS[name] for name in peers]
            if ours:
                sheet = contact_sheet.side_by_side(frames, ours, DEFAULT_QUALITY, codecs)
            else:
                curve = frontier(results.curves[peers[-1]])
                sheet = contact_sheet.side_by_side(
                    frames, codecs[-1], curve[len(curve) // 2].setting, codecs[:-1]
                )
            write_png(out / "crops.png", sheet)
    return results
