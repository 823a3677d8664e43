"""The store's models, loaded when they are first needed."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from flcs_server.store import Store

if TYPE_CHECKING:
    from flcs_model.model import Model


class ModelCache:
    def __init__(self, store: Store) -> None:
        self.file = store.models.file
        self.get = functools.lru_cache(16)(self._load)

    def _load(self, model_id: str | None) -> Model:
        from flcs_model.load import model_from_bytes

        return model_from_bytes(self.file(model_id))
