"""Reconstructs pending frames from the store, a batch at a time, giving each node its turn."""

import json
import logging
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from flcs_server.reconstruct.chains import Chains, NoModelError, Unpacked
from flcs_server.reconstruct.gallery import DEFAULT_CAP, Gallery
from flcs_server.reconstruct.models import Models
from flcs_server.store import State, Store, StoredFrame
from flcs_shared.database import transaction
from flcs_shared.errors import PacketError

log = logging.getLogger(__name__)

_BATCH_PIXELS = 8 * 640 * 480
_BATCH_FRAMES = 32
_TURN = 8
_MAX_CRASHES = 3


@dataclass(frozen=True)
class _Job:
    frame: StoredFrame
    unpacked: Unpacked
    model: str

    @property
    def pixels(self) -> int:
        return self.unpacked.measurements.width * self.unpacked.measurements.height


class Worker:
    def __init__(self, store: Store, *, refine: int | None = None, image_cap: int = DEFAULT_CAP) -> None:
        self._store = store
        self._db = store.db
        self._refine = refine
        self._models = Models(store)
        self._last_node = 0
        self._owed: Counter[str] = Counter()
        self._known_models: object = None
        self.chains = Chains(store)
        self.gallery = Gallery(store, image_cap)

    def retry_undecodable(self) -> None:
        """Give them another try, since this may be a newer release than the one that gave up."""
        self._db.execute("UPDATE frames SET state = 0, crashes = 0 WHERE state = 3")

    def count_crash(self) -> None:
        """The last worker died. Its frames now go alone, and one that keeps killing is left out."""
        self._db.execute(
            "UPDATE frames SET crashes = crashes + 1 WHERE state = 0 AND id IN "
            "(SELECT j.value FROM scratch s, json_each(s.value) j WHERE s.name = 'batch')"
        )

    def step(self) -> int:
        """Do one batch. Returns how many frames it settled, which is 0 when none are pending."""
        self._wake_frames_with_new_models()
        jobs: list[_Job] = []
        settled = 0
        for frame in self._pending():
            if frame.crashes and jobs:
                break
            self._db.execute(
                "INSERT OR REPLACE INTO scratch VALUES ('batch', ?)",
                (json.dumps([frame.id, *(job.frame.id for job in jobs)]),),
            )
            settled += 1
            if job := self._unpack(frame):
                jobs.append(job)
                self._owed[frame.node] += job.pixels
            if frame.crashes or settled == _BATCH_FRAMES or sum(j.pixels for j in jobs) >= _BATCH_PIXELS:
                break
        for model in {job.model for job in jobs}:
            self._reconstruct(model, [job for job in jobs if job.model == model])
        return settled

    def _wake_frames_with_new_models(self) -> None:
        models = self._db.execute("SELECT max(rank) FROM models").fetchone()
        if models != self._known_models:
            with transaction(self._db):
                self._db.execute(
                    "UPDATE frames SET state = 0 WHERE state = 2 AND sampler IN (SELECT sampler FROM models)"
                )
                self._db.execute(
                    "DELETE FROM problems WHERE kind = 'model' AND node IN "
                    "(SELECT id FROM nodes WHERE needs_model = 0)"
                )
            self._known_models = models

    def _pending(self) -> Iterator[StoredFrame]:
        """The oldest few frames of each node, once round the fleet, from after the node that was served last.

        A turn is worth a batch of pixels. A node that took more, with a huge frame, sits out as many turns.
        """
        next_node = "SELECT min(node) FROM frames INDEXED BY frames_pending WHERE state = 0 AND node > ?"
        served: set[int] = set()
        while True:
            (node,) = self._db.execute(next_node, (self._last_node,)).fetchone()
            if node is None:
                (node,) = self._db.execute(next_node, (0,)).fetchone()
            if node is None or node in served:
                return
            frames = self._store.select(
                "f.id IN (SELECT id FROM frames INDEXED BY frames_pending WHERE state = 0 AND node = ? "
                "ORDER BY id LIMIT ?) ORDER BY f.id",
                node,
                _TURN,
            )
            self._last_node = node
            owed = self._owed.pop(frames[0].node, 0) - _BATCH_PIXELS
            if owed > 0:
                self._owed[frames[0].node] = owed
            else:
                served.add(node)
                yield from frames

    def _unpack(self, frame: StoredFrame) -> _Job | None:
        parent = self._store.parent(frame)
        after_failure = parent is not None and parent.state == State.UNDECODABLE
        try:
            if frame.crashes >= _MAX_CRASHES:
                raise PacketError("Reconstruction died on it three times. Check the server's free memory.")
            if not frame.key and parent and parent.state == State.NEEDS_MODEL and parent.sampler:
                raise NoModelError(parent.sampler)
            if not frame.key and after_failure:
                self._settle(frame, State.UNDECODABLE, "It is predicted from a frame that cannot be decoded.")
                return None
            unpacked = self.chains.unpack(frame)
            model = self._store.model_for(unpacked.sampler)
            self._models.get(model)
        except NoModelError as error:
            with transaction(self._db):
                self._settle(frame, State.NEEDS_MODEL, str(error), error.sampler)
                self._store.report(frame.node, "model", str(error))
        except (sqlite3.Error, MemoryError):
            raise
        except Exception as error:  # Whatever one node's bytes set off must not stop the others' frames.
            log.debug("Raised here:", exc_info=True)
            with transaction(self._db):
                self._settle(frame, State.UNDECODABLE, str(error))
                self._store.report(frame.node, "undecodable", f"Frame {frame.sequence} is kept. {error}")
                if not after_failure:  # If one key frame did not help, more would only cost the node bytes.
                    self._db.execute(
                        "UPDATE streams SET broken = max(broken, ?) WHERE id = ?",
                        (frame.sequence, frame.stream),
                    )
        else:
            return _Job(frame, unpacked, str(model))
        return None

    def _settle(self, frame: StoredFrame, state: State, problem: str, sampler: str | None = None) -> None:
        self._db.execute(
            "UPDATE frames SET state = ?, problem = ?, sampler = ? WHERE id = ?",
            (state, problem, sampler, frame.id),
        )

    def _reconstruct(self, model: str, jobs: list[_Job]) -> None:
        images = self._models.get(model).reconstruct(
            [job.unpacked.measurements for job in jobs], self._refine
        )
        rows = []
        for job, rgb in zip(jobs, images, strict=True):
            seen, size = job.unpacked.measurements, self.gallery.save(job.frame, rgb)
            made = job.unpacked.sampler, model, self._refine
            rows.append((*made, seen.width, seen.height, seen.checksum, size, job.frame.id))
        with transaction(self._db):
            self._db.executemany(
                "UPDATE frames SET state = 1, problem = NULL, sampler = ?, model = ?, refine = ?, width = ?, "
                "height = ?, checksum = ?, image_bytes = ? WHERE id = ?",
                rows,
            )
        self.gallery.trim()
