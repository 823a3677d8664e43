"""The broker that `listen` uses: amqtt in a child process, or one that is already running."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flcs_server.access.roster import Access
from flcs_server.children import Child
from flcs_shared.extras import require
from flcs_shared.mqtt.broker import PLAIN_PORT, Broker, BrokerError

log = logging.getLogger(__name__)

READY = "ready"


class EmbeddedBroker(Child):
    """Open to this machine on loopback and, once a node is enrolled in `data`, to the network with TLS.

    `port` 0 picks a free one. `bind` limits the TLS port to one address. A restart keeps the port.
    """

    DIED = "The embedded broker died"

    def __init__(self, data: Path, *, port: int = PLAIN_PORT, bind: str | None = None) -> None:
        self.address = Broker("127.0.0.1", port)
        self._data = data
        self._bind = bind

    def start(self) -> None:
        """Return once the broker takes connections."""
        require("server", "amqtt")
        with self._listen() as listener:
            self.address = Broker(*listener.getsockname())
            level = log.getEffectiveLevel()
            self._spawn("flcs_server.broker.child", listener, data=self._data, bind=self._bind, level=level)
        answer = self._output().readline().strip()
        if answer != READY:
            self.stop()
            raise BrokerError(answer or "The embedded broker died as it started. Reinstall the server extra.")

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
