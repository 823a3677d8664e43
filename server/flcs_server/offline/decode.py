"""Decodes a folder of packets in capture order, and stands in for frames that a one-way link lost."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flcs_model.model import Model
from flcs_server.offline.spool import Spool, Spooled
from flcs_server.reconstruct.engine import BATCH_PIXELS
from flcs_server.times import file_stamp
from flcs_shared.codec.sampler import Sampler
from flcs_shared.codec.unpack import Measurements, Unpacker
from flcs_shared.errors import InputError, ModelError, PacketError
from flcs_shared.images.batches import batches
from flcs_shared.images.files import list_files, write_png
from flcs_shared.storage.files import UNFINISHED, filling
from flcs_shared.terminal.console import for_terminal, progress, say

_MOST_CONCEALED = 32  # lost in a row; a longer outage is left as a gap


@dataclass
class Totals:
    written: int = 0
    concealed: int = 0  # of those written
    undecodable: int = 0  # whole packets that gave no image
    problems: int = 0

    def report(self, message: str) -> None:
        self.problems += 1
        say(f"Skipped: {message}")


def read_measurements(source: Path, sampler: Sampler, totals: Totals) -> Iterator[tuple[str, Measurements]]:
    """Each frame that decodes, as `NUMBER_TIME.png`. The others are reported.

    A frame that a one-way link lost for good repeats the last one, as `NUMBER_concealed.png`.
    """
    paths = [source] if source.is_file() else list_files(source)
    if not paths:
        raise InputError(f"There are no packets in {source}. Give a folder that flcs-edge encode wrote.")
    return _read(paths, sampler, totals)


def _read(paths: list[Path], sampler: Sampler, totals: Totals) -> Iterator[tuple[str, Measurements]]:
    with closing(Spool(totals.report)) as spool:
        for path in progress(paths, "Reading"):
            if path.name == UNFINISHED:
                totals.report(f"The last frames of {path.parent}, which encode did not finish. Run it again.")
            else:
                spool.add(path)
        spool.finish()
        yield from _frames(progress(spool, "Decoding"), sampler, totals)


def _frames(spool: Iterable[Spooled], sampler: Sampler, totals: Totals) -> Iterator[tuple[str, Measurements]]:
    last: Measurements | None = None
    for frame, measurements in _unpack(spool, sampler, totals):
        lost: list[int] = []
        if frame.lost_after > _MOST_CONCEALED:
            totals.report(f"{frame.lost_after:,} frames after {frame.file} are missing.")
        else:
            lost += range(frame.number + 1, frame.number + 1 + frame.lost_after)
        if measurements:
            last = measurements
            yield f"{frame.number:06d}_{file_stamp(frame.packet.time)}.png", measurements
        elif last and frame.one_way:
            lost.insert(0, frame.number)
        else:
            totals.undecodable += 1
        if last:
            totals.concealed += len(lost)
            yield from ((f"{number:06d}_concealed.png", last) for number in lost)


def _unpack(
    frames: Iterable[Spooled], sampler: Sampler, totals: Totals
) -> Iterator[tuple[Spooled, Measurements | None]]:
    """Each cause is reported once, and not again for the frames that depend on the one that failed."""
    unpacker = Unpacker(sampler)
    expected: tuple[int, int] | None = None  # the (stream, sequence) that continues the chain
    broken: int | None = None  # the stream that waits for a key frame
    wrong_models: set[str] = set()
    for frame in frames:
        file, packet, measurements = frame.file, frame.packet, None
        if not packet.key and broken == packet.stream:
            yield frame, None
            continue
        follows = expected == (packet.stream, packet.sequence)
        after_gap = not follows and expected is not None and expected[0] == packet.stream
        broken, expected = packet.stream, None
        if packet.key and after_gap and not frame.one_way:
            totals.report(f"The frame before {file} is missing. Copy its packet again.")
        try:
            if follows or packet.key:
                measurements = unpacker.unpack(packet.body, key=packet.key)
                broken, expected = None, (packet.stream, packet.sequence + 1)
            elif not (after_gap and frame.one_way):
                totals.report(
                    f"{file} and the frames after it, up to the next key frame, are predicted from frame "
                    f"{frame.number - 1}, which is missing. Copy that packet again."
                )
        except ModelError as error:
            if str(error) not in wrong_models:
                wrong_models.add(str(error))
                totals.report(f"{file} and all frames of its sampler: {for_terminal(error)}")
        except PacketError as error:
            totals.report(f"{file} and the frames after it, up to the next key frame: {for_terminal(error)}")
        yield frame, measurements


def decode_folder(source: Path, out: Path, model: Model, *, refine: int | None = None) -> Totals:
    totals = Totals()
    frames = read_measurements(source, model.sampler, totals)
    with filling(out):
        for batch in batches(frames, lambda named: named[1].width * named[1].height, BATCH_PIXELS):
            names, measurements = zip(*batch, strict=True)
            for name, rgb in zip(names, model.reconstruct(measurements, refine), strict=True):
                write_png(out / name, rgb)
                totals.written += 1
    return totals
