"""The broker that `listen` uses: amqtt in a child process, or one that is already running."""

from __future__ import annotations

import json
import logging
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from flcs_server.access.roster import Access
from flcs_server.children import start_child
from flcs_shared.extras import require
from flcs_shared.mqtt.broker import PLAIN_PORT, Broker, BrokerError

log = logging.getLogger(__name__)

READY = "ready"


class EmbeddedBroker:
    """Open to this machine on loopback and, once a node is enrolled in `data`, to the network with TLS.

    `port` 0 picks a free one. `bind` limits the TLS port to one address. It ends when this process does.
    """

    def __init__(self, data: Path, *, port: int = PLAIN_PORT, bind: str | None = None) -> None:
        self.address = Broker("127.0.0.1", port)
        self._data = data
        self._bind = bind
        self._child: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        return None if self._child is None else self._child.pid

    def start(self) -> None:
        """Return once the broker takes connections."""
        require("server", "amqtt")
        settings = {"data": str(self._data), "bind": self._bind, "log_level": log.getEffectiveLevel()}
        with self._listen() as listener:
            self.address = Broker(*listener.getsockname())
            descriptor = listener.fileno()
            self._child = start_child(
                "flcs_server.broker.child",
                json.dumps(settings),
                str(descriptor),
                answers=True,
                descriptors=[descriptor],
            )
        assert self._child.stdout is not None
        answer = self._child.stdout.readline().strip()
        if answer != READY:
            self.stop()
            raise BrokerError(answer or "The embedded broker died as it started. Reinstall the server extra.")

    def stop(self) -> None:
        """Kill the broker. It holds nothing that anyone relies on."""
        if self._child is not None:
            with self._child as child:
                child.kill()
            self._child = None

    def check(self) -> None:
        """Start the broker again, on the same port, if it has died."""
        if self._child is not None and self._child.poll() is not None:
            log.warning("The embedded broker died (status %d). Starting it again.", self._child.returncode)
            self.stop()
            self.start()

    def _listen(self) -> socket.socket:
        try:
            return socket.create_server((self.address.host, self.address.port), backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise BrokerError(
                f"Cannot open port {self.address.port} for the embedded broker ({cause}). Choose another "
                f"with --port or, if a broker already runs there, use it with --broker {self.address}."
            ) from None


class ExternalBroker:
    """A broker that someone else keeps running."""

    def __init__(self, address: Broker) -> None:
        self.address = address

    def check(self) -> None:
        """Nothing here can restart it."""


@contextmanager
def open_broker(
    data: Path, url: str | None = None, *, port: int = PLAIN_PORT, bind: str | None = None
) -> Iterator[EmbeddedBroker | ExternalBroker]:
    """The broker at `url` with this server's own login, or the embedded one if `url` is None."""
    if url is None:
        with EmbeddedBroker(data, port=port, bind=bind) as embedded:
            yield embedded
        return
    address = Broker.parse(url)
    if not address.private:
        log.warning("Frames from %s are not encrypted, and anyone can forge them. Prefer mqtts://.", address)
    yield ExternalBroker(Access(data).server_login(address))
