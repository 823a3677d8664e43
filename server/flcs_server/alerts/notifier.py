"""What `listen` runs for alerts. Each job has a thread, so a slow webhook holds up nothing else."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

from flcs_server.access.roster import read_broker
from flcs_server.alerts.mqtt import Publisher
from flcs_server.alerts.silence import Silence
from flcs_server.alerts.webhook import Webhook, check_url
from flcs_server.store import Store
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import Broker
from flcs_shared.terminal.console import LogOnce

log = logging.getLogger(__name__)

_TELL_S = 0.5
_CHECK_S = 5
_MAX_RETRY_S = 120
_SHORT_BREAK_S = 30  # Nodes try again for longer than this, so it hides none of them.


@dataclass(frozen=True)
class Outlets:
    webhook: str | None = field(default=None, repr=False)
    home_assistant: bool = False
    broker: Broker | None = None
    """In place of the nodes' broker."""

    @classmethod
    def read(cls, webhook: str | None, home_assistant: bool, publish_to: Path | None) -> Self:
        broker = read_broker(publish_to)[0] if publish_to else None
        return cls(check_url(webhook) if webhook else None, home_assistant, broker)


class _Job(Protocol):
    def step(self) -> None: ...

    def close(self) -> None: ...


class Notifier:
    def __init__(self, data: Path, broker: Broker, outlets: Outlets) -> None:
        self._data = data
        self._stop = threading.Event()
        self._since = self._heard = 0.0
        broker = outlets.broker or broker
        jobs: list[tuple[str, float, Callable[[Store], _Job]]] = [
            ("The watch for late nodes", _CHECK_S, lambda store: Silence(store, self._listening_since)),
            ("The webhook", _TELL_S, lambda store: Webhook(store, outlets.webhook)),
            (
                "Publishing",
                _TELL_S,
                lambda store: Publisher(store, broker, home_assistant=outlets.home_assistant),
            ),
        ]
        self._threads = [threading.Thread(target=self._run, args=job, daemon=True) for job in jobs]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(1)

    def hearing(self, connected: bool) -> None:
        """Say often whether nodes can reach the server. None is blamed for a time when they could not."""
        if connected:
            now = time.time()
            if abs(now - self._heard) > _SHORT_BREAK_S:
                self._since = now
            self._heard = now

    def _listening_since(self) -> float | None:
        return self._since if abs(time.time() - self._heard) <= _SHORT_BREAK_S else None

    def _run(self, name: str, period: float, make: Callable[[Store], _Job]) -> None:
        with Store(self._data) as store, closing(make(store)) as job:
            wait, complain = period, LogOnce(log, level=logging.ERROR)
            while not self._stop.wait(wait):
                try:
                    job.step()
                    wait = period
                    complain.reset()
                except Exception as error:
                    log.debug("Raised here:", exc_info=True)
                    cause = store.explain(error) if isinstance(error, sqlite3.Error) else error
                    text = str(cause) if isinstance(cause, FlcsError) else repr(cause)
                    complain(f"{name} waits, and will try again. {text}")
                    wait = min(2 * wait, _MAX_RETRY_S)
