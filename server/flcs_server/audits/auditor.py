"""Measures the true PSNR of audited frames, and again whenever one is rebuilt."""

import logging

import numpy as np
import torch
from torch.nn import functional

from flcs_model.field.model import FieldModel
from flcs_model.model import Model, to_pixels
from flcs_server.audits import drift, record
from flcs_server.reconstruct.chains import Chains
from flcs_server.reconstruct.images import kept
from flcs_server.reconstruct.models import ModelCache
from flcs_server.store import Store, StoredFrame
from flcs_shared.codec.layout import Pixels
from flcs_shared.codec.unpack import Measurements
from flcs_shared.errors import ModelError, PacketError
from flcs_shared.storage.sqlite import transaction

log = logging.getLogger(__name__)

_BATCH = 8
_WARM_PIXELS = 4 * 640 * 480


class Auditor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._models = ModelCache(store)
        self._chains = Chains(store, "audits", warm_pixels=_WARM_PIXELS)

    def close(self) -> None:
        self._chains.close()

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
            audit, model = record.read(self._store, audit_id), self._models.get(frame.model)
            measurements = self._chains.unpack(frame).measurements
        except (PacketError, ModelError) as error:
            log.warning("%s: the audit of frame %d cannot be measured. %s", frame.node, frame.sequence, error)
            return None, None
        if (rebuilt := kept(self._store, frame)) is None:
            (rebuilt,) = model.reconstruct([measurements], frame.refine)
        psnr, plain = audit.psnr(rebuilt), plain_image(model, measurements)
        return psnr, None if plain is None else psnr - audit.psnr(plain)


def plain_image(model: Model, measurements: Measurements) -> Pixels | None:
    """Phi^T y, or None for a preset in which that is no picture."""
    if not isinstance(model, FieldModel):
        return None
    image = np.empty((measurements.height, measurements.width, 3), np.uint8)
    for piece, tile in zip(measurements.slices, measurements.format.tiles, strict=True):
        y = torch.tensor(piece.y, device=model.device).float().reshape(1, -1, *tile.grid)
        tile.paste(to_pixels(functional.pixel_shuffle(model.phi.squares(model.phi.pictures(y)), 2))[0], image)
    return image
