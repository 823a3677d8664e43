"""Sends alerts out of `listen`, by webhook and MQTT, and runs the watch for late nodes.

Each job has a thread, so a slow webhook holds up nothing else.
"""

from __future__ import annotations

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from flcs_server.access import topics
from flcs_server.alerts import record
from flcs_server.alerts.silence import Silence
from flcs_server.store import Store
from flcs_shared.errors import FlcsError, InputError
from flcs_shared.mqtt.broker import Broker, BrokerError, UnreachableError, UntrustedError, connect, new_client
from flcs_shared.settings import read_broker
from flcs_shared.terminal.console import LogOnce

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage

log = logging.getLogger(__name__)

_TELL_S = 0.5
_CHECK_S = 5
_MAX_RETRY_S = 120
_WEBHOOK_S = 15
_BROKER_S = 20
_BODY_REFUSED = (400, 413, 415, 422)
_SHORT_BREAK_S = 30  # Nodes try again for longer than this, so it hides none of them.

_Job = Callable[[Store], AbstractContextManager[Callable[[], None]]]  # It gives the step to repeat.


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


class Notifier:
    def __init__(self, data: Path, broker: Broker, outlets: Outlets) -> None:
        self._data = data
        self._stop = threading.Event()
        self._since = self._heard = 0.0
        broker, since = outlets.broker or broker, self._listening_since
        jobs: list[tuple[str, float, _Job]] = [
            ("The watch for late nodes", _CHECK_S, lambda store: nullcontext(Silence(store, since).step)),
            ("The webhook", _TELL_S, lambda store: nullcontext(partial(_post_all, store, outlets.webhook))),
            ("Publishing", _TELL_S, lambda store: Publisher(store, broker, outlets.home_assistant)),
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

    def _run(self, name: str, period: float, make: _Job) -> None:
        with Store(self._data) as store, make(store) as step:
            wait, complain = period, LogOnce(log, level=logging.ERROR)
            while not self._stop.wait(wait):
                try:
                    step()
                    wait = period
                    complain.reset()
                except Exception as error:
                    log.debug("Raised here:", exc_info=True)
                    cause = store.explain(error) if isinstance(error, sqlite3.Error) else error
                    text = str(cause) if isinstance(cause, FlcsError) else repr(cause)
                    complain(f"{name} waits, and will try again. {text}")
                    wait = min(2 * wait, _MAX_RETRY_S)


def check_url(url: str) -> str:
    import httpx

    try:
        parsed = httpx.URL(url := url.strip())
        usable = parsed.scheme in ("http", "https") and parsed.host and urlsplit(url).port != 0
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise InputError("--webhook must be a web address, such as https://example.org/hook.")
    return url


def _post_all(store: Store, url: str | None) -> None:
    """With no address it discards the notices, so that adding a webhook later does not replay old alerts."""
    for notice in record.waiting(store, "webhook"):
        if url:
            _post(url, notice)


def _post(url: str, notice: record.Notice) -> None:
    """A webhook's address is often its secret, so messages name only the host."""
    import httpx

    host = urlsplit(url).hostname
    headers = {"Content-Type": "application/json", "Idempotency-Key": notice.key}
    try:
        with httpx.stream("POST", url, content=notice.body, headers=headers, timeout=_WEBHOOK_S) as response:
            status = response.status_code
    except httpx.HTTPError as error:
        raise FlcsError(
            f"Cannot reach the webhook at {host} ({type(error).__name__}). Check --webhook and the network."
        ) from None
    if status in _BODY_REFUSED:
        log.error("The webhook at %s refused an alert (HTTP %d). It must take flcs's JSON.", host, status)
    elif not 200 <= status < 300:
        raise FlcsError(f"The webhook at {host} answered HTTP {status}. Check --webhook.")


class Publisher:
    """Publishes alerts and Home Assistant's messages, on an MQTT connection of their own.

    It connects when it first has something to say, and runs paho's loop itself, on the caller's thread.
    """

    def __init__(self, store: Store, broker: Broker, home_assistant: bool) -> None:
        self._store, self._broker = store, broker
        self._client: Client | None = None
        self._discovery = None
        if home_assistant:
            from flcs_server.alerts.home_assistant import Discovery

            self._discovery = Discovery(store)

    def step(self) -> None:
        if self._client and self._client.loop(0):
            self._drop()
        for notice in record.waiting(self._store, "mqtt"):
            self._publish(topics.alert(notice.node), notice.body)
        if self._discovery:
            self._connected()
            for topic, payload in self._discovery.news():
                self._publish(topic, payload)

    def __enter__(self) -> Callable[[], None]:
        return self.step

    def __exit__(self, *_: object) -> None:
        if self._client and self._discovery:
            self._client.publish(topics.SERVER_STATUS, b"offline")
        self._drop()

    def _drop(self) -> None:
        client, self._client = self._client, None
        if client:
            client.disconnect()

    def _publish(self, topic: str, payload: bytes) -> None:
        client = self._connected()
        sent = client.publish(topic, payload, qos=1)
        self._wait(client, lambda: not sent.rc and sent.is_published())

    def _connected(self) -> Client:
        if self._client is None:
            client = new_client(self._broker)
            if self._discovery:
                client.will_set(topics.SERVER_STATUS, b"offline")
                client.on_message = self._received
            try:
                connect(client, self._broker)
            except UnreachableError as error:
                raise BrokerError(error.cause) from None
            except UntrustedError as error:
                raise BrokerError(f"{error.cause} Check the broker's address and ca_file.") from None
            self._client = client
            self._wait(client, client.is_connected)
            if self._discovery:
                client.subscribe(topics.HOME_ASSISTANT_STATUS)
                self._discovery.forget()
        return self._client

    def _wait(self, client: Client, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _BROKER_S
        while not done():
            if client.loop(0.2) or time.monotonic() > deadline:
                self._drop()
                raise BrokerError(f"The broker at {self._broker} refused the login, or hung up.")

    def _received(self, _client: Client, _user: Any, message: MQTTMessage) -> None:
        if self._discovery and message.payload == b"online":
            self._discovery.forget()
