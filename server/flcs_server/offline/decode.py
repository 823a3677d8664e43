"""Decodes a folder of packets in capture order, and stands in for frames that a one-way link lost."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import tee
from operator import attrgetter
from pathlib import Path
from typing import Any

from flcs_model.load import load_model, starter_for
from flcs_model.model import Model
from flcs_server.offline.spool import Spool, Spooled
from flcs_server.reconstruct.images import png_of
from flcs_server.reconstruct.pipeline import HERE, Order, Pipeline, open_pool
from flcs_server.reconstruct.pool import Pool
from flcs_server.reconstruct.runner import AFTER_FAILURE, Finish, Link, Neighbours, Recipe
from flcs_server.reconstruct.states import Lane
from flcs_server.times import file_stamp
from flcs_shared.codec.body import FrameFormat, read_format
from flcs_shared.codec.sampler import Sampler
from flcs_shared.codec.unpack import Measurements
from flcs_shared.errors import ChainError, FlcsError, InputError, ModelError, PacketError
from flcs_shared.images.files import list_files
from flcs_shared.storage.files import UNFINISHED, filling, replacing
from flcs_shared.terminal.console import for_terminal, progress, say
from flcs_shared.wire.packet import Packet

_MOST_CONCEALED = 32  # lost in a row; a longer outage is left as a gap

_Reader = Callable[[str], Model | Sampler]  # for a sampler's id


@dataclass
class Totals:
    written: int = 0
    concealed: int = 0  # of those written
    undecodable: int = 0  # whole packets that gave no image
    problems: int = 0

    def report(self, message: str) -> None:
        self.problems += 1
        say(f"Skipped: {message}")


class _Packets:
    """A spool as a `pipeline.Source`."""

    def __init__(self, spool: Spool, reader: _Reader) -> None:
        self._spool, self._reader = spool, reader

    def link(self, packet: Packet) -> Link:
        return Link(f"{packet.stream}-{packet.sequence}", packet.key, packet.to_bytes())

    def parent(self, packet: Packet) -> Packet:
        if (parent := self._spool.packet(packet.stream, packet.sequence - 1)) is None:
            raise ChainError(AFTER_FAILURE)
        return parent

    def child(self, packet: Packet) -> Packet | None:
        return self._spool.packet(packet.stream, packet.sequence + 1)

    def file(self, recipe: Recipe) -> bytes:
        return self._reader(recipe.sampler).to_bytes()


def decode_folder(
    source: Path,
    out: Path,
    model: Model | None = None,
    *,
    refine: int | None = None,
    quick: bool = False,
    workers: int | None = None,
) -> Totals:
    """With no `model`, the starter, for its own sampler or an earlier one. `quick` is the first pass."""
    totals, paths = Totals(), _paths(source)
    model_for = lru_cache(16)(lambda sampler: model or starter_for(sampler) or load_model(None))

    def recipe(form: FrameFormat) -> Recipe:
        chosen = model_for(form.sampler_id)
        if pool.here:
            pool.here.runner.lend(chosen)
        neighbours = Neighbours() if chosen.has_second_pass and not quick else None
        return Recipe(chosen.sampler.id, form.width * form.height, chosen.id, refine, neighbours)

    with filling(out), closing(open_pool(workers)) as pool:
        for name, png in _read(paths, pool, model_for, recipe, png_of, totals):
            with replacing(out / name) as partial:
                partial.write_bytes(png)
            totals.written += 1
    return totals


def read_measurements(source: Path, sampler: Sampler, totals: Totals) -> Iterator[tuple[str, Measurements]]:
    """Each frame that decodes, named as `decode_folder` names its image."""

    def recipe(form: FrameFormat) -> Recipe:
        return Recipe(sampler.id, form.width * form.height)

    finish = attrgetter("measurements")
    return _read(_paths(source), open_pool(HERE), lambda _: sampler, recipe, finish, totals)


def _paths(source: Path) -> list[Path]:
    if not (paths := [source] if source.is_file() else list_files(source)):
        raise InputError(f"There are no packets in {source}. Give a folder that flcs-edge encode wrote.")
    return paths


def _read(
    paths: list[Path],
    pool: Pool,
    reader: _Reader,
    recipe: Callable[[FrameFormat], Recipe],
    finish: Finish,
    totals: Totals,
) -> Iterator[tuple[str, Any]]:
    """What `finish` gives for each frame that decodes, as `NUMBER_TIME.png`. The others are reported.

    A frame that a one-way link lost for good repeats the last one, as `NUMBER_concealed.png`.
    """
    with closing(Spool(totals.report)) as spool:
        for path in progress(paths, "Reading"):
            if path.name == UNFINISHED:
                totals.report(f"The last frames of {path.parent}, which encode did not finish. Run it again.")
            else:
                spool.add(path)
        spool.finish()
        pipeline, (ahead, behind) = Pipeline(_Packets(spool, reader), pool), tee(progress(spool, "Decoding"))
        results = pipeline.results(_orders(ahead, recipe, finish))
        pairs = ((frame, result) for (_, result), frame in zip(results, behind, strict=True))
        yield from _named(_reported(pairs, totals), totals)


def _orders(
    frames: Iterable[Spooled], recipe: Callable[[FrameFormat], Recipe], finish: Finish
) -> Iterator[Order[Packet]]:
    stretch = 0
    how: Recipe | FlcsError = ChainError(AFTER_FAILURE)
    for number, _, packet, *_ in frames:
        if packet.key:
            try:
                stretch, how = number, recipe(read_format(packet.body))
            except PacketError as error:
                how = error
        yield Order([packet], Lane(stretch), how, finish)


def _named(results: Iterable[tuple[Spooled, Any]], totals: Totals) -> Iterator[tuple[str, Any]]:
    last = None
    for frame, result in results:
        lost: list[int] = []
        if frame.lost_after > _MOST_CONCEALED:
            totals.report(f"{frame.lost_after:,} frames after {frame.file} are missing.")
        else:
            lost += range(frame.number + 1, frame.number + 1 + frame.lost_after)
        if result:
            last = result
            yield f"{frame.number:06d}_{file_stamp(frame.packet.time)}.png", result
        elif last and frame.one_way:
            lost.insert(0, frame.number)
        else:
            totals.undecodable += 1
        if last:
            totals.concealed += len(lost)
            yield from ((f"{number:06d}_concealed.png", last) for number in lost)


def _reported(results: Iterable[tuple[Spooled, Any]], totals: Totals) -> Iterator[tuple[Spooled, Any]]:
    """With None for each error. A cause is reported once, and not for the frames that depend on it."""
    expected: tuple[int, int] | None = None  # the (stream, sequence) that continues the chain
    broken: int | None = None  # the stream that waits for a key frame
    wrong_models: set[str] = set()
    for frame, result in results:
        file, packet = frame.file, frame.packet
        if not packet.key and broken == packet.stream:
            yield frame, None
            continue
        follows = expected == (packet.stream, packet.sequence)
        after_gap = not follows and expected is not None and expected[0] == packet.stream
        broken, expected = packet.stream, None
        if packet.key and after_gap and not frame.one_way:
            totals.report(f"The frame before {file} is missing. Copy its packet again.")
        if not (follows or packet.key):
            if not (after_gap and frame.one_way):
                totals.report(
                    f"{file} and the frames after it, up to the next key frame, are predicted from frame "
                    f"{frame.number - 1}, which is missing. Copy that packet again."
                )
        elif isinstance(result, ModelError):
            if str(result) not in wrong_models:
                wrong_models.add(str(result))
                totals.report(f"{file} and all frames of its sampler: {for_terminal(result)}")
        elif isinstance(result, PacketError):
            totals.report(f"{file} and the frames after it, up to the next key frame: {for_terminal(result)}")
        elif isinstance(result, FlcsError):
            raise result
        else:
            broken, expected = None, (packet.stream, packet.sequence + 1)
        yield frame, None if isinstance(result, FlcsError) else result
