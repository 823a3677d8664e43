"""The embedded broker: its ports, the gate that logs clients in before amqtt sees them, and the routing.

amqtt's own plugins come too late. It replaces the session that has a client's id before it checks the
password, sends wills without asking the ACL, and has no limit on size or silence. So the gate reads CONNECT
itself and hands amqtt a plain one, with a new id, a clean session and no will.

A guest is a client on loopback with no login. It may use any topic that is not about an enrolled node. The
router checks that as it passes each message on, since a name can be enrolled at any moment.
"""

import asyncio
import itertools
import logging
import socket
import ssl
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from amqtt.adapters import BufferReader
from amqtt.broker import Broker
from amqtt.mqtt.connack import NOT_AUTHORIZED, UNACCEPTABLE_PROTOCOL_VERSION, ConnackPacket
from amqtt.mqtt.connect import ConnectPacket, ConnectPayload, ConnectVariableHeader
from amqtt.session import Session
from amqtt.utils import gen_client_id

from flcs_server.access import topics
from flcs_server.access.roster import Access, Roster, matches
from flcs_server.broker.client import BROKEN, Client, RefusedError
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import BrokerError
from flcs_shared.mqtt.topics import SERVER_LOGIN
from flcs_shared.terminal.console import LogOnce

log = logging.getLogger("flcs_server.broker.launch")

POLL_SECONDS = 0.25
LOGIN_SECONDS = 30
MAX_CLIENTS = 4  # for one login; a fifth replaces the oldest
MAX_WARNINGS = 100  # a minute, and each once, so that a client in a loop cannot fill the disk
_MQTT_311 = 4
_MQTT_5 = b"\x00\x04MQTT\x05"  # how its CONNECT begins, which amqtt cannot read
_NOT_MQTT_5 = b"\x20\x03\x00\x84\x00"  # its CONNACK for "unsupported protocol version"
_REFUSED = 0x80
_GUEST = "guest/"  # begins a guest's client id


class Router(Broker):
    """amqtt's broker, with routing whose cost does not grow with the fleet.

    It binds no port and admits every client: both are the gate's work. amqtt compares each message with every
    subscription, and each node has one. These overrides reach into its private methods, which is why
    pyproject.toml holds it to one minor release.
    """

    def __init__(self, access: Access, warn: LogOnce) -> None:
        super().__init__(
            {
                "listeners": {"default": {"type": "external"}},
                "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
            }
        )
        self._access = access
        self._warn = warn
        self._wildcards: set[str] = set()

    def waiting(self, client_id: str) -> int:
        """How many of a client's messages have been read and not yet routed."""
        session, _ = self.sessions.get(client_id, (None, None))
        return 0 if session is None else session.delivered_message_queue.qsize()

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> int:
        """Grants QoS 0, so that passing a message on never waits for its receiver."""
        name, _ = subscription
        if self._barred(session, name, reading=True):
            return _REFUSED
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
        assert session and topic is not None and data is not None  # only a will could lack them
        if self._barred(session, topic, reading=False):
            if sender := self._client(session):
                await sender.close()
            return
        names = [topic, *(name for name in self._wildcards if self._matches(topic, name))]
        for receiver in [receiver for name in names for receiver, _ in self.subscriptions.get(name, ())]:
            handler = self._get_handler(receiver)
            if handler and not self._barred(receiver, topic, reading=True):
                await handler.mqtt_publish(topic, data, 0, retain=False)

    def _client(self, session: Session) -> Client | None:
        handler = self._get_handler(session)
        return handler.writer if handler and isinstance(handler.writer, Client) else None

    def _barred(self, session: Session, topic: str, *, reading: bool) -> bool:
        """Whether this is a guest on an enrolled node's topic. A trusted account may read its alerts."""
        node = topics.subject(topic) if str(session.client_id).startswith(_GUEST) else None
        if node is None or (reading and topic == topics.SERVER_STATUS):
            return False
        if reading and topic == topics.alert(node) and (client := self._client(session)) and client.trusted:
            return False
        try:
            if node not in self._access.roster().logins:
                return False
        except (FlcsError, OSError):  # Any name may be enrolled. `serve` logs the cause.
            return True
        self._warn(
            f"Kept a local client with no login off the topics of {node}, which is enrolled. A node needs "
            "`flcs-edge join` and its mqtts:// address, and another program the login in access/login.toml."
        )
        return True

    async def retain_message(self, *_: object, **__: object) -> None:
        """Keeps nothing. amqtt would send it to clients that never subscribed."""

    async def _publish_retained_messages_for_subscription(self, *_: object, **__: object) -> None:
        """There are none, and amqtt asks once for every subscription at every login."""


class LoginGate:
    """`server_hash` is that of the password with which the `listen` that started this broker logs in."""

    def __init__(self, access: Access, router: Router, server_hash: str, warn: LogOnce) -> None:
        self._access = access
        self._router = router
        self._server_hash = server_hash
        self._warn = warn
        # By user name and password hash, oldest first.
        self._clients: dict[tuple[str, str], list[Client]] = {}

    def drop_revoked(self, roster: Roster) -> None:
        for (name, known), clients in self._clients.items():
            if roster.logins.get(name) != known:
                log.info("Disconnected %s: its login was revoked.", name)
                for client in clients:
                    client.abort()

    async def serve(self, reader: StreamReader, writer: StreamWriter, local: bool = False) -> None:
        client = Client(reader, writer, self._warn)
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                header, body = await client.receive()
            if body.startswith(_MQTT_5):
                self._refuse_version(client, _NOT_MQTT_5)
                return
            hello = await ConnectPacket.from_stream(BufferReader(body), header)
            if hello.proto_level != _MQTT_311:
                self._refuse_version(client, ConnackPacket.build(0, UNACCEPTABLE_PROTOCOL_VERSION).to_bytes())
            elif local and not hello.username_flag:
                await self._route(client, hello.keep_alive, _GUEST)
            elif (
                local and hello.username == SERVER_LOGIN and matches(self._server_hash, hello.password or "")
            ):
                await self._route(client, hello.keep_alive)
            else:
                await self._log_in(client, hello)
        except FlcsError as error:
            self._warn(str(error))
        except (RefusedError, *BROKEN):
            log.debug("A connection from %s ended early.", client.get_peer_info()[0])
        finally:
            await client.close()

    def _refuse_version(self, client: Client, answer: bytes) -> None:
        self._warn(
            f"Refused a client from {client.get_peer_info()[0]}: the embedded broker speaks only MQTT 3.1.1, "
            "not MQTT 5 or 3.1. Leave ChirpStack or Home Assistant on its own broker, and name that in a "
            "file for --lorawan or --publish-to."
        )
        client.write(answer)

    async def _log_in(self, client: Client, hello: ConnectPacket) -> None:
        roster, name = self._access.roster(), hello.username or ""
        if not roster.admits(name, hello.password or ""):
            cause = "wrong password" if name in roster.logins else "not enrolled"
            self._warn(f"Refused {name[:64]!r} from {client.get_peer_info()[0]}: {cause}.")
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

    async def _route(self, client: Client, keep_alive: int, prefix: str = "") -> None:
        client_id = prefix + gen_client_id()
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
                self._gate.serve, self._bind, port, ssl=self._context, backlog=socket.SOMAXCONN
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


async def serve(
    data: Path, listener: socket.socket, bind: str | None, server_hash: str, ready: Callable[[], None]
) -> None:
    """Call `ready` once the ports take connections, and then follow the enrolments for ever."""
    access, warn = Access(data), LogOnce(log, most=MAX_WARNINGS)
    router = Router(access, warn)
    await router.start()
    gate = LoginGate(access, router, server_hash, warn)
    tls = TlsPort(access, gate, bind)
    await tls.follow()
    on_loopback = partial(gate.serve, local=True)
    async with await asyncio.start_server(on_loopback, sock=listener, backlog=socket.SOMAXCONN):
        ready()
        for poll in itertools.count(1):
            await asyncio.sleep(POLL_SECONDS)
            if poll * POLL_SECONDS % 60 == 0:
                warn.reset()
            try:
                await tls.follow()
            except (FlcsError, OSError) as error:
                warn(str(error))
