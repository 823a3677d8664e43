"""The table `models`."""

from __future__ import annotations

import hashlib
import sqlite3
from typing import TYPE_CHECKING

from flcs_shared.storage.sqlite import transaction

if TYPE_CHECKING:
    from flcs_model.model import Model


class Models:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, model: Model, *, chosen: bool = True) -> None:
        """Copy a model in. A chosen one takes over its sampler's frames from now on."""
        data, sampler = model.to_bytes(), model.sampler.to_bytes()
        self._db.execute(
            "INSERT INTO models VALUES (?, ?, ?, (SELECT coalesce(max(rank), 0) + 1 FROM models), ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET chosen = excluded.chosen, rank = excluded.rank, "
            "sha256 = excluded.sha256, sampler_data = excluded.sampler_data, data = excluded.data "
            "WHERE excluded.chosen OR chosen < 0",
            (model.id, model.sampler.id, chosen, model_digest(sampler, data), sampler, data),
        )

    def keep(self, model: Model) -> None:
        """Copy in a model that is meant for some nodes only. It takes over nobody's frames."""
        with transaction(self._db):
            if not self._db.execute("SELECT 1 FROM models WHERE id = ?", (model.id,)).fetchone():
                self.add(model, chosen=False)
                self._db.execute("UPDATE models SET chosen = -1 WHERE id = ?", (model.id,))

    def for_sampler(self, sampler_id: str, node: str | None = None) -> str | None:
        """The model for a sampler's frames: the last that was rolled out to `node`, else everybody's."""
        row = (
            self._db.execute(
                "SELECT model FROM rollouts WHERE node = (SELECT id FROM nodes WHERE name = ?) "
                "AND sampler = ? AND undone IS NULL ORDER BY id DESC",
                (node, sampler_id),
            ).fetchone()
            or self._db.execute(
                "SELECT id FROM models WHERE sampler = ? "
                "ORDER BY chosen DESC, CASE WHEN chosen < 0 THEN rank ELSE -rank END",
                (sampler_id,),
            ).fetchone()
        )
        return str(row[0]) if row else None


def model_digest(sampler_data: bytes, data: bytes) -> str:
    return hashlib.sha256(sampler_data + data).hexdigest()
