"""Measures the true PSNR of audited frames, and again whenever one is rebuilt."""

import logging
from functools import lru_cache, partial

from flcs_server.audits import drift, record
from flcs_server.reconstruct.images import Images
from flcs_server.reconstruct.models import stored_model
from flcs_server.store import Store, StoredFrame
from flcs_shared.errors import ModelError, PacketError
from flcs_shared.storage.sqlite import transaction

log = logging.getLogger(__name__)

_BATCH = 8


class Auditor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._models = lru_cache(16)(partial(stored_model, store))
        self._images = Images(store, "audits")

    def step(self) -> int:
        """Do a bounded piece of work. Returns 0 when there is none."""
        store = self._store
        done = record.index(store)
        rows, nodes = [], set()
        for audit, frame_id, rebuilds in record.due(store, _BATCH):
            frame = store.frames[frame_id]
            rows.append((audit, rebuilds, *self._measure(audit, frame)))
            nodes.add(frame.node)
        if rows:
            with transaction(store.db):
                for row in rows:
                    record.score(store, *row)
                for node in nodes:
                    drift.judge(store, node, record.like_the_latest(store, node))
        return done + len(rows)

    def _measure(self, audit_id: int, frame: StoredFrame) -> tuple[float | None, float | None]:
        """The PSNR of the frame's image, and how much of it the model added."""
        try:
            audit, model = record.read(self._store, audit_id), self._models(frame.model)
            measurements = self._images.unpack(frame)
        except (PacketError, ModelError) as error:
            log.warning("%s: the audit of frame %d cannot be measured. %s", frame.node, frame.sequence, error)
            return None, None
        if (rebuilt := self._images.get(frame)) is None:
            return None, None
        psnr, plain = audit.psnr(rebuilt), model.linear_image(measurements)
        return psnr, None if plain is None else psnr - audit.psnr(plain)
