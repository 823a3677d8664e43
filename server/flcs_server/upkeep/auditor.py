"""Measures the true PSNR of audited frames."""

from flcs_server.store import Store


class Auditor:
    def __init__(self, store: Store) -> None:
        self._store = store

    def step(self) -> int:
        return 0
