"""The embedded broker: its ports, the gate that logs clients in before amqtt sees them, and the routing.

amqtt's own plugins come too late. It replaces the session that has a client's id before it checks the
password, sends wills without asking the ACL, and has no limit on size or silence. So the gate reads CONNECT
itself and hands amqtt a plain one, with a new id, a clean session and no will.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from amqtt.adapters import BufferReader
from amqtt.broker import Broker
from amqtt.mqtt.connack import NOT_AUTHORIZED, UNACCEPTABLE_PROTOCOL_VERSION, ConnackPacket
from amqtt.mqtt.connect import ConnectPacket, ConnectPayload, ConnectVariableHeader
from amqtt.session import Session
from amqtt.utils import gen_client_id

from flcs_server.access.roster import Access, Roster
from flcs_server.broker.client import BROKEN, Client, RefusedError
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import BrokerError
from flcs_shared.mqtt.topics import SERVER_LOGIN
from flcs_shared.terminal.console import LogOnce

log = logging.getLogger("flcs_server.broker.launch")

POLL_SECONDS = 0.25
LOGIN_SECONDS = 30
MAX_CLIENTS = 4  # for one login; a fifth replaces the oldest
MAX_WARNINGS = 100  # a minute
_MQTT_311 = 4
_REFUSED = 0x80


class Router(Broker):
    """amqtt's broker, with routing whose cost does not grow with the fleet.

    It binds no port and admits every client: both are the gate's work. amqtt compares each message with every
    subscription, and each node has one. These overrides reach into its private methods, which is why
    pyproject.toml holds it to one minor release.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "listeners": {"default": {"type": "external"}},
                "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
            }
        )
        self._wildcards: set[str] = set()

    def waiting(self, client_id: str) -> int:
        """How many of a client's messages have been read and not yet routed."""
        session, _ = self.sessions.get(client_id, (None, None))
        return 0 if session is None else session.delivered_message_queue.qsize()

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> int:
        """Grants QoS 0, so that passing a message on never waits for its receiver."""
        name, _ = subscription
        granted = await super().add_subscription((name, 0), session)
        if granted != _REFUSED and ("+" in name or "#" in name):
            self._wildcards = (self._wildcards & self.subscriptions.keys()) | {name}
        return granted

    async def _broadcast_message(
        self,
        session: Session | None,
        topic: str | None,
        data: bytes | bytearray | None,
        force_qos: object = None,
    ) -> None:
        assert topic is not None and data is not None  # only a will could lack them
        names = [topic, *(name for name in self._wildcards if self._matches(topic, name))]
        for receiver in [receiver for name in names for receiver, _ in self.subscriptions.get(name, ())]:
            if handler := self._get_handler(receiver):
                await handler.mqtt_publish(topic, data, 0, retain=False)

    async def retain_message(self, *_: object, **__: object) -> None:
        """Keeps nothing. amqtt would send it to clients that never subscribed."""

    async def _publish_retained_messages_for_subscription(self, *_: object, **__: object) -> None:
        """There are none, and amqtt asks once for every subscription at every login."""


class LoginGate:
    def __init__(self, access: Access, router: Router) -> None:
        self._access = access
        self._router = router
        # By user name and password hash, oldest first.
        self._clients: dict[tuple[str, str], list[Client]] = {}
        self._warn_once = LogOnce(log, most=MAX_WARNINGS)
        self._warned_since = time.monotonic()

    async def from_loopback(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._serve(Client(reader, writer, self.warn), local=True)

    async def from_network(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._serve(Client(reader, writer, self.warn), local=False)

    def drop_revoked(self, roster: Roster) -> None:
        for (name, known), clients in self._clients.items():
            if roster.logins.get(name) != known:
                log.info("Disconnected %s: its login was revoked.", name)
                for client in clients:
                    client.abort()

    def warn(self, message: str) -> None:
        """Log each message once a minute, so that a client in a loop cannot fill the disk."""
        if time.monotonic() - self._warned_since > 60:
            self._warn_once.reset()
            self._warned_since = time.monotonic()
        self._warn_once(message)

    async def _serve(self, client: Client, *, local: bool) -> None:
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                header, body = await client.receive()
            hello = await ConnectPacket.from_stream(BufferReader(body), header)
            if hello.proto_level != _MQTT_311:
                client.write(ConnackPacket.build(0, UNACCEPTABLE_PROTOCOL_VERSION).to_bytes())
            elif local and not hello.username_flag:
                await self._route(client, hello.keep_alive)
            else:
                await self._log_in(client, hello)
        except FlcsError as error:
            self.warn(str(error))
        except (RefusedError, *BROKEN):
            log.debug("A connection from %s ended early.", client.get_peer_info()[0])
        finally:
            await client.close()

    async def _log_in(self, client: Client, hello: ConnectPacket) -> None:
        roster, name = self._access.roster(), hello.username or ""
        if not roster.admits(name, hello.password or ""):
            cause = "wrong password" if name in roster.logins else "not enrolled"
            self.warn(f"Refused {name[:64]!r} from {client.get_peer_info()[0]}: {cause}.")
            client.write(ConnackPacket.build(0, NOT_AUTHORIZED).to_bytes())
            return
        client.node = None if name == SERVER_LOGIN else name
        login = (name, roster.logins[name])
        clients = self._clients.setdefault(login, [])
        clients.append(client)
        for stale in clients[:-MAX_CLIENTS]:
            stale.abort()
        try:
            await self._route(client, hello.keep_alive)
        finally:
            clients.remove(client)
            if not clients:
                del self._clients[login]

    async def _route(self, client: Client, keep_alive: int) -> None:
        client_id = gen_client_id()
        plain = ConnectVariableHeader(ConnectVariableHeader.CLEAN_SESSION_FLAG)
        client.hand_over(ConnectPacket(None, plain, ConnectPayload(client_id)).to_bytes())
        client.idle_limit = 1.5 * keep_alive or None
        client.waiting = lambda: self._router.waiting(client_id)
        await self._router.external_connected(client, client, "default")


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


async def serve(data: Path, listener: socket.socket, bind: str | None, ready: Callable[[], None]) -> None:
    """Call `ready` once the ports take connections, and then follow the enrolments for ever."""
    access, router = Access(data), Router()
    await router.start()
    gate = LoginGate(access, router)
    tls = TlsPort(access, gate, bind)
    await tls.follow()
    async with await asyncio.start_server(gate.from_loopback, sock=listener, backlog=socket.SOMAXCONN):
        ready()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await tls.follow()
            except (FlcsError, OSError) as error:
                gate.warn(str(error))
