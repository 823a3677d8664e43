"""Reconstruct a folder of packets as a folder of PNG files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from flcs_model.model import Model
from flcs_server.offline.measurements import Totals, read_measurements
from flcs_server.reconstruct.engine import BATCH_PIXELS
from flcs_shared.images import write_png
from flcs_shared.outputs import filling
from flcs_shared.unpack import Measurements


def decode_folder(source: Path, out: Path, model: Model, *, refine: int | None = None) -> Totals:
    totals = Totals()
    frames = read_measurements(source, model.sampler, totals)
    with filling(out):
        for batch in _batches(frames):
            for name, rgb in zip(batch, model.reconstruct(list(batch.values()), refine), strict=True):
                write_png(out / name, rgb)
                totals.written += 1
    return totals


def _batches(frames: Iterable[tuple[str, Measurements]]) -> Iterator[dict[str, Measurements]]:
    batch: dict[str, Measurements] = {}
    for name, measurements in frames:
        batch[name] = measurements
        if sum(frame.width * frame.height for frame in batch.values()) >= BATCH_PIXELS:
            yield batch
            batch = {}
    if batch:
        yield batch
