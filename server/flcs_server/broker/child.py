"""The embedded broker's process. Its first line of output is READY or the reason why it cannot run."""

import asyncio
import logging
import resource
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from flcs_server.access.roster import Access, Roster
from flcs_server.broker.gate import LoginGate
from flcs_server.broker.launch import READY
from flcs_server.children import run_child
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import BrokerError

log = logging.getLogger("flcs_server.broker.launch")

POLL_SECONDS = 0.25


class TlsPort:
    """Keeps the network port and its certificate in step with the enrolments."""

    def __init__(self, access: Access, gate: LoginGate, bind: str | None) -> None:
        self._access = access
        self._gate = gate
        self._bind = bind
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._context.num_tickets = 0  # nodes never resume a session, and tickets cost metered bytes
        self._server: asyncio.Server | None = None
        self._port: int | None = None
        self._followed: Roster | None = None

    async def follow(self) -> None:
        roster = self._access.roster()
        if roster is self._followed:
            return
        self._gate.drop_revoked(roster)
        if roster.hosts:
            try:
                self._context.load_cert_chain(self._access.certificate, self._access.key)
            except OSError as error:
                raise BrokerError(
                    f"Cannot load the broker's certificate from {self._access.folder} ({error.strerror}). "
                    "Run `enroll` and `listen` as one user, or restore the folder from a backup."
                ) from None
            if roster.port != self._port:
                await self._open(roster.port)
        self._followed = roster

    async def _open(self, port: int) -> None:
        try:
            server = await asyncio.start_server(
                self._gate.from_network, self._bind, port, ssl=self._context, backlog=socket.SOMAXCONN
            )
        except OSError as error:
            raise BrokerError(
                f"Cannot open TLS port {port} for the enrolled nodes ({error.strerror}). Stop the program "
                "that holds it and check --bind. If that program is your broker, use it with --broker."
            ) from None
        if self._server is not None:
            self._server.close()
        self._server, self._port = server, port
        log.info("Enrolled nodes can connect with TLS on port %d.", port)


async def serve(data: Path, listener: socket.socket, bind: str | None) -> None:
    access = Access(data)
    gate = await LoginGate.open(access)
    tls = TlsPort(access, gate, bind)
    await tls.follow()
    async with await asyncio.start_server(gate.from_loopback, sock=listener, backlog=socket.SOMAXCONN):
        print(READY, flush=True)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await tls.follow()
            except (FlcsError, OSError) as error:
                gate.warn(str(error))


def main(data: str, descriptor: int, bind: str | None, level: int) -> None:
    log.setLevel(level)
    for noisy in ("amqtt", "asyncio"):  # both log a traceback when a link drops, which is routine here
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    with suppress(ValueError):  # a node takes a descriptor, and the usual soft limit is 1,024
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        asyncio.run(serve(Path(data), socket.socket(fileno=descriptor), bind))
    except (FlcsError, OSError) as error:
        print(error, flush=True)


if __name__ == "__main__":
    run_child(main)
