"""Rebuilds reconstructed frames with another model or refinement. `listen` may be running."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

from flcs_server.reconstruct.chains import Chains
from flcs_server.reconstruct.engine import BATCH_PIXELS
from flcs_server.reconstruct.images import ImageCache, image_path
from flcs_server.reconstruct.models import ModelCache
from flcs_server.reconstruct.pipeline import BATCH_FRAMES, Job, Pipeline
from flcs_server.store import State, Store, StoredFrame
from flcs_server.times import ALWAYS
from flcs_server.worker.followers import Followers
from flcs_server.worker.loop import open_engine
from flcs_shared.errors import InputError, ModelError, PacketError
from flcs_shared.images.batches import batches
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.console import progress

if TYPE_CHECKING:
    from flcs_model.model import Model

log = logging.getLogger(__name__)


@dataclass
class Totals:
    rebuilt: int = 0
    current: int = 0  # already made with this model and refinement
    other_sampler: int = 0
    unreconstructed: int = 0  # left to `listen`
    failed: int = 0

    def fail(self, frame: StoredFrame, error: Exception) -> None:
        self.failed += 1
        log.warning("Frame %d of %s stays as it was. %s", frame.sequence, frame.node, error)


def reprocess(
    store: Store,
    nodes: Sequence[str] = (),
    *,
    since: float = ALWAYS.since,
    until: float = ALWAYS.until,
    model: Model | None = None,
    refine: int | None = None,
    ray: str | None = None,
) -> Totals:
    """Rebuild the frames of `nodes`, or of all, with `model` or else the one that new frames would get.

    Frames already made so are skipped, so a run that was stopped goes on where it was.
    """
    totals = Totals()
    wanted = _choose(store, nodes, since, until, model, refine, totals)
    if not wanted:
        return totals
    with (
        closing(open_engine(ModelCache(store), ray, store.data)) as engine,
        closing(Chains(store)) as chains,
        closing(Followers(store)) as followers,
    ):
        engine.capacity()
        if model:
            store.models.keep(model)
        save = partial(_replace, store, ImageCache(store, sys.maxsize))
        pipeline, least = Pipeline(store, engine, refine, save, followers.see), BATCH_PIXELS // BATCH_FRAMES
        for jobs in batches(
            _jobs(store, chains, wanted, totals), lambda job: max(job.pixels, least), BATCH_PIXELS
        ):
            pipeline.add(jobs)
            _finish(pipeline, totals, wait=False)
        _finish(pipeline, totals, wait=True)
    return totals


def _choose(
    store: Store,
    nodes: Sequence[str],
    since: float,
    until: float,
    model: Model | None,
    refine: int | None,
    totals: Totals,
) -> dict[int, str]:
    """The row of each frame to rebuild, with its model, in the order that unpacks each packet once."""
    wanted: dict[int, str] = {}
    model_for = cache(store.models.for_sampler)
    names = dict.fromkeys(nodes) or store.nodes.names()
    for name in names:
        found = []
        for frame in store.frames.between(name, since=since, until=until):
            if frame.state != State.RECONSTRUCTED:
                totals.unreconstructed += 1
            elif model and model.sampler.id != frame.sampler:
                totals.other_sampler += 1
            else:
                target = model.id if model else str(model_for(frame.sampler, name))
                if (frame.model, frame.refine) == (target, refine):
                    totals.current += 1
                else:
                    found.append((frame.stream, frame.sequence, frame.id, target))
        wanted |= {row: target for _, _, row, target in sorted(found)}
    if totals == Totals() and not wanted:
        raise InputError(
            "There are no frames in that span of time. Check `node`, `since` and `until`.",
            "node",
            "since",
            "until",
        )
    if model and totals.other_sampler and not (wanted or totals.current):
        raise InputError(
            f"None of these frames was made with the model's sampler, {model.sampler.id}. "
            "A frame can be rebuilt only by a decoder for its own sampler."
        )
    return wanted


def _jobs(store: Store, chains: Chains, wanted: dict[int, str], totals: Totals) -> Iterator[Job]:
    for row in progress(wanted, "Reprocessing"):
        frame = store.frames[row]
        try:
            yield Job(frame, chains.unpack(frame), wanted[row])
        except (PacketError, ModelError) as error:
            totals.fail(frame, error)


def _finish(pipeline: Pipeline, totals: Totals, *, wait: bool) -> None:
    while batch := pipeline.finish(wait=wait):
        for frame in batch.frames:
            if batch.error:
                totals.fail(frame, batch.error)
            else:
                totals.rebuilt += 1


def _replace(store: Store, cache: ImageCache, frame: StoredFrame, rgb: Rgb) -> int:
    """An image that is no longer kept stays so, which holds the cache to the cap that `listen` has."""
    size = cache.save(frame, rgb) if frame.image_bytes else 0
    if not size:
        image_path(store.data, frame).unlink(missing_ok=True)
    return size
