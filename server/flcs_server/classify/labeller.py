"""Labels the regions of stored frames with the classifiers that are attached to them."""

from flcs_server.store import Store


class Labeller:
    def __init__(self, store: Store) -> None:
        self._store = store

    def close(self) -> None:
        pass

    def step(self) -> int:
        return 0
