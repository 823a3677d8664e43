"""What follows reconstruction: traits and alerts, audits, and labels. A fault in one stops nothing else."""

import logging
import sqlite3
import time
from collections.abc import Callable
from typing import Protocol

from flcs_server.audits.auditor import Auditor
from flcs_server.classify.labeller import Labeller
from flcs_server.store import Store, StoredFrame
from flcs_server.worker.observer import Observer
from flcs_shared.images.resize import Rgb

log = logging.getLogger(__name__)

_REST_S = 60
_BUSY_SHARE = 0.1


class _Follower(Protocol):
    def step(self) -> int: ...

    def close(self) -> None: ...


class Followers:
    def __init__(self, store: Store) -> None:
        self._observer = Observer(store)
        self._all: list[_Follower] = [self._observer, Auditor(store), Labeller(store)]
        self._resting: dict[str, float] = {}
        self._next_turn: dict[str, float] = {}

    def close(self) -> None:
        for follower in self._all:
            follower.close()

    def see(self, frame: StoredFrame, rgb: Rgb) -> None:
        """Traits are quickest to take while the image is at hand. `step` takes up any that this misses."""
        self._guarded("Observer", lambda: self._observer.see(frame, rgb))

    def step(self, *, busy: bool = False) -> int:
        """A bounded piece of each one's work. Returns how much was done.

        While reconstruction is `busy`, none gets more than a share of the time.
        """
        done = 0
        for follower in self._all:
            name, start = type(follower).__name__, time.monotonic()
            if not busy or start >= self._next_turn.get(name, 0):
                done += self._guarded(name, follower.step)
                self._next_turn[name] = start + (time.monotonic() - start) / _BUSY_SHARE
        return done

    def _guarded(self, name: str, work: Callable[[], int | None]) -> int:
        if time.monotonic() < self._resting.get(name, 0):
            return 0
        try:
            return work() or 0
        except sqlite3.Error:
            raise
        except Exception as error:
            log.debug("Raised here:", exc_info=True)
            log.error("The %s failed, and tries again in a minute: %r", name.lower(), error)
            self._resting[name] = time.monotonic() + _REST_S
            return 0
