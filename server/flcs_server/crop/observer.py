"""Looks at each reconstructed frame once: its traits, its previews, and whether the view has changed."""

from flcs_server.store import Store, StoredFrame
from flcs_shared.images import Rgb


class Observer:
    def __init__(self, store: Store) -> None:
        self._store = store

    def see(self, frame: StoredFrame, rgb: Rgb) -> None:
        """Take in a frame whose row already says that it is reconstructed."""

    def step(self) -> int:
        """Measure for a moment what is behind. Returns the number of frames, which is 0 when none are."""
        return 0
