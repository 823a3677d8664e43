"""What follows reconstruction: traits and alerts, audits, and labels. A fault in one stops nothing else."""

import logging
import sqlite3
import time
from collections.abc import Callable
from typing import Protocol

from flcs_server.audits.auditor import Auditor
from flcs_server.classify.labeller import Labeller
from flcs_server.store import Store
from flcs_server.worker.observer import Observer

log = logging.getLogger(__name__)

_REST_S = 60


class _Follower(Protocol):
    def step(self) -> int: ...

    def close(self) -> None: ...


class Followers:
    def __init__(self, store: Store) -> None:
        self._all: list[_Follower] = [Observer(store), Auditor(store), Labeller(store)]
        self._resting: dict[str, float] = {}

    def close(self) -> None:
        for follower in self._all:
            follower.close()

    def step(self) -> int:
        """A bounded piece of each one's work. Returns how much was done."""
        return sum(self._guarded(type(follower).__name__, follower.step) for follower in self._all)

    def _guarded(self, name: str, work: Callable[[], int]) -> int:
        if time.monotonic() < self._resting.get(name, 0):
            return 0
        try:
            return work()
        except sqlite3.Error:
            raise
        except Exception as error:
            log.debug("Raised here:", exc_info=True)
            log.error("The %s failed, and tries again in a minute: %r", name.lower(), error)
            self._resting[name] = time.monotonic() + _REST_S
            return 0
