"""The dashboard in a process of its own, so that no visitor can slow or stop ingest."""

import errno
import json
import logging
import socket
import sys
import time
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from flcs_server.children import end_with_parent, start_child
from flcs_server.web import https
from flcs_server.web.password import Password
from flcs_shared.errors import InputError
from flcs_shared.extras import require
from flcs_shared.terminal import console

log = logging.getLogger("flcs_server.web")

DEFAULT_PORT = 8760

_RESTART_S = 5


@dataclass(frozen=True)
class Web:
    """Where to serve. With no `port`, the default or the next that is free."""

    bind: str | None = None
    port: int | None = None
    certificate: Path | None = None
    """PEM, holding the key and the chain. Beyond loopback, the default is one that the server makes."""


class Dashboard:
    """This process holds the port, so it outlasts a restart. The child ends when this process does."""

    def __init__(self, data: Path, web: Web) -> None:
        self._data = data
        self._web = web

    def __enter__(self) -> Self:
        require("server", "fastapi", "uvicorn", "jinja2", "plotly", "prometheus_client")
        self._certificate = self._web.certificate and https.check_certificate(self._web.certificate)
        self._socket = _open_port(self._web.bind or "127.0.0.1", self._web.port)
        host, port = self._socket.getsockname()[:2]
        address = ip_address(host)
        self._local = address.is_loopback
        host = socket.gethostname() if address.is_unspecified else host
        if not (self._local or self._certificate):
            self._certificate = https.own_certificate(self._data, host)
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self._certificate else 'http'}://{name}:{port}/"
        self._start()
        log.info("The dashboard is at %s", self.url)
        if not self._local and not Password(self._data).is_set():
            log.warning("The dashboard is locked until you run `flcs-server password`.")
        return self

    def __exit__(self, *_: object) -> None:
        with self._socket, self._child:
            self._child.kill()

    @property
    def pid(self) -> int:
        return self._child.pid

    def check(self) -> None:
        """Start it again if it has died."""
        if self._child.poll() is not None and time.monotonic() - self._started > _RESTART_S:
            log.warning("The dashboard died (status %d). Starting it again.", self._child.returncode)
            self._child.communicate()
            self._start()

    def _start(self) -> None:
        descriptor = self._socket.fileno()
        settings = [str(self._data), descriptor, self._local, self._certificate]
        self._started = time.monotonic()
        self._child = start_child(__name__, json.dumps(settings, default=str), descriptors=[descriptor])


def _open_port(host: str, wanted: int | None) -> socket.socket:
    ports = [*range(DEFAULT_PORT, DEFAULT_PORT + 10), 0] if wanted is None else [wanted]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        port = ports.pop(0)
        try:
            return socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not ports:
                cause = str(error.strerror).partition(" (while")[0]
                raise InputError(
                    f"Cannot serve the dashboard on {host}, port {port} ({cause}). "
                    "Choose another --web-port, or give --bind an address of this machine."
                ) from None


def _serve(data: str, descriptor: int, local: bool, certificate: str | None) -> None:
    end_with_parent()
    import uvicorn

    from flcs_server.web.app import create_app

    # SQLite lets go of the interpreter at every row, and would wait this long for it behind a busy thread.
    sys.setswitchinterval(0.0002)
    config = uvicorn.Config(
        create_app(Path(data), local=local),
        ssl_certfile=certificate,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        server_header=False,
    )
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    console.run(lambda: _serve(*json.loads(sys.argv[1])))
