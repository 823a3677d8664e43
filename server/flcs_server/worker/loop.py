"""Reconstructs pending frames from the store, a batch at a time, giving each node its turn."""

from __future__ import annotations

import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from flcs_server.reconstruct.chains import Chains, NoModelError
from flcs_server.reconstruct.engine import (
    BATCH_PIXELS,
    ClusterError,
    Engine,
    LocalEngine,
    RayAddress,
)
from flcs_server.reconstruct.images import ImageCache
from flcs_server.reconstruct.models import ModelCache
from flcs_server.reconstruct.pipeline import BATCH_FRAMES, Job, Pipeline
from flcs_server.store import State, Store, StoredFrame, streams
from flcs_server.store.folder import IMAGE_CAP
from flcs_server.worker.followers import Followers
from flcs_shared.errors import PacketError
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.console import LogOnce

log = logging.getLogger(__name__)

_TURN = 8
_MAX_CRASHES = 3
_FOLLOW_EVERY_S = 10  # under a backlog
_REJOIN_S = 10


class Worker:
    def __init__(
        self, store: Store, *, refine: int | None = None, image_cap: int = IMAGE_CAP, ray: str | None = None
    ) -> None:
        self._store = store
        self._db = store.db
        self._models = ModelCache(store)
        self._engine = open_engine(self._models, ray, store.data)
        self._followers = Followers(store)
        self._followed = time.monotonic()
        self._rejoin_at = 0.0
        self._complain = LogOnce(log, level=logging.ERROR)
        self._suspects: list[int] | None = None
        self._last_node = 0
        self._owed: Counter[str] = Counter()
        self._known_models: int | None = None
        self.chains = Chains(store, "frames")
        self.image_cache = ImageCache(store, image_cap)
        self._pipeline = Pipeline(store, self._engine, refine, self.image_cache.save, self._followers.see)

    def retry_undecodable(self) -> None:
        """Give them another try, since this may be a newer release than the one that gave up."""
        self._store.frames.retry_undecodable()

    def count_crash(self) -> None:
        """The last worker died. Its frames now go alone, and one that keeps killing is left out."""
        self._store.frames.count_crash()

    def step(self) -> int:
        """Do a batch of frames or, with none pending, of what follows them. Returns 0 when all is done."""
        done = 0
        try:
            if time.monotonic() >= self._rejoin_at:
                done = self._advance()
        except ClusterError as error:
            self._complain(f"Reconstruction waits. {error}")
            self._rejoin_at = time.monotonic() + _REJOIN_S
            self._suspect([])
            self._pipeline.clear()
            self._engine.close()
        if not done or time.monotonic() - self._followed > _FOLLOW_EVERY_S:
            done += self._followers.step(busy=bool(done))
            self._followed = time.monotonic()
        return done

    def _advance(self) -> int:
        self._suspect([])
        self._engine.capacity()  # Joins the cluster while no frame can be blamed for it.
        self._wake_frames_with_new_models()
        jobs: list[Job] = []
        taken = finished = 0
        for frame in self._pending():
            if frame.crashes and jobs:
                break
            self._suspect([frame, *(job.frame for job in jobs)])
            taken += 1
            if job := self._unpack(frame):
                jobs.append(job)
                self._owed[frame.node] += job.pixels
            if frame.crashes or taken == BATCH_FRAMES or sum(j.pixels for j in jobs) >= BATCH_PIXELS:
                break
        self._pipeline.add(jobs)
        self._suspect([])
        while batch := self._pipeline.finish(wait=not (taken or finished), arrived=self._suspect):
            if batch.error:
                log.warning("%s", batch.error)
                self._suspect(batch.frames)
                self.count_crash()
            else:
                self.image_cache.trim()
                self._complain.reset()
            self._suspect([])
            finished += len(batch.frames)
        return taken or finished

    def _suspect(self, frames: Iterable[StoredFrame]) -> None:
        """Note the frames that are to blame if this process dies now."""
        if (ids := [frame.id for frame in frames]) != self._suspects:
            self._store.frames.suspect(ids)
            self._suspects = ids

    def _wake_frames_with_new_models(self) -> None:
        store = self._store
        if (models := store.models.revision()) != self._known_models:
            with transaction(self._db):
                store.frames.retry_with_samplers(set(store.models.samplers().values()))
                for node in store.nodes.all():
                    if not node.needs_model:
                        store.nodes.resolve(node.id, "model")
            self._known_models = models

    def _pending(self) -> Iterator[StoredFrame]:
        """The oldest few frames of each node, once round the fleet, from after the node that was served last.

        A turn is worth a batch of pixels. A node that took more, with a huge frame, sits out as many turns.
        """
        served: set[int] = set()
        started = self._pipeline.frames
        while (node := self._store.frames.next_pending_node(self._last_node)) and node not in served:
            frames = self._store.frames.pending(node, started, _TURN)
            self._last_node = node
            owed = self._owed.pop(frames[0].node, 0) - BATCH_PIXELS if frames else 0
            if owed > 0:
                self._owed[frames[0].node] = owed
            else:
                served.add(node)
                yield from frames

    def _unpack(self, frame: StoredFrame) -> Job | None:
        parent = self._store.frames.parent(frame)
        after_failure = parent is not None and parent.state == State.UNDECODABLE
        try:
            if frame.crashes >= _MAX_CRASHES:
                raise PacketError("Reconstruction died on it three times. Check the server's free memory.")
            if not frame.key and parent and parent.state == State.NEEDS_MODEL and parent.sampler:
                raise NoModelError(parent.sampler)
            if not frame.key and after_failure:
                with transaction(self._db):
                    if self._store.frames.parent(frame) == parent:
                        problem = "It is predicted from a frame that cannot be decoded."
                        self._store.frames.mark_undecodable(frame, problem)
                return None
            unpacked = self.chains.unpack(frame)
            model = self._store.models.for_sampler(unpacked.sampler, frame.node)
            self._models.get(model)
        except NoModelError as error:
            with transaction(self._db):
                self._store.frames.mark_needs_model(frame, str(error), error.sampler)
                self._store.nodes.report(frame.node, "model", str(error))
        except (sqlite3.Error, MemoryError):
            raise
        except Exception as error:  # Whatever one node's bytes set off must not stop the others' frames.
            log.debug("Raised here:", exc_info=True)
            with transaction(self._db):
                if self._store.frames.parent(frame) != parent:  # On a one-way link, it may just have arrived.
                    return None
                self._store.frames.mark_undecodable(frame, str(error))
                self._store.nodes.report(
                    frame.node, "undecodable", f"Frame {frame.sequence} is kept. {error}"
                )
                if not after_failure:  # If one key frame did not help, more would only cost the node bytes.
                    streams.ask_for_key(self._store, frame)
        else:
            return Job(frame, unpacked, str(model))
        return None


def open_engine(models: ModelCache, ray: str | None, data: Path) -> Engine:
    if ray is None:
        return LocalEngine(models)
    address = RayAddress.parse(ray)
    from flcs_server.reconstruct.ray import RayEngine

    return RayEngine(models, address, data / "ray")
