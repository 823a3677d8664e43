"""The store's models, loaded when they are first needed."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from flcs_server.store import Store
from flcs_shared.errors import ModelError

if TYPE_CHECKING:
    from flcs_model.model import Model


class ModelCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.get = functools.lru_cache(16)(self._load)

    def file(self, model_id: str | None) -> bytes:
        row = self._store.db.execute("SELECT data FROM models WHERE id = ?", (model_id,)).fetchone()
        if row is None:
            raise ModelError(f"The store lacks model {model_id}. Give its file to `flcs-server add-model`.")
        return bytes(row[0])

    def _load(self, model_id: str | None) -> Model:
        from flcs_model.load import model_from_bytes

        return model_from_bytes(self.file(model_id))
