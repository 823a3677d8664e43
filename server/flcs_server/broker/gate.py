"""Logs clients in before amqtt sees them.

amqtt's own plugins come too late. It replaces the session that has a client's id before it checks the
password, sends wills without asking the ACL, and has no limit on size or silence. So the gate reads CONNECT
itself and hands amqtt a plain one, with a new id, a clean session and no will.
"""

import asyncio
import logging
import time
from typing import Self

from amqtt.adapters import BufferReader
from amqtt.mqtt.connack import NOT_AUTHORIZED, UNACCEPTABLE_PROTOCOL_VERSION, ConnackPacket
from amqtt.mqtt.connect import ConnectPacket, ConnectPayload, ConnectVariableHeader
from amqtt.utils import gen_client_id

from flcs_server.access.roster import Access, Roster
from flcs_server.broker.client import BROKEN, Client, RefusedError
from flcs_server.broker.router import Router
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.topics import SERVER_LOGIN

log = logging.getLogger("flcs_server.broker.launch")

LOGIN_SECONDS = 30
MAX_CLIENTS = 4  # for one login; a fifth replaces the oldest
MAX_WARNINGS = 100  # a minute
_MQTT_311 = 4


class LoginGate:
    def __init__(self, access: Access, router: Router) -> None:
        self._access = access
        self._router = router
        self._clients: dict[
            tuple[str, str], list[Client]
        ] = {}  # by user name and password hash, oldest first
        self._warned: set[str] = set()
        self._warned_since = time.monotonic()

    @classmethod
    async def open(cls, access: Access) -> Self:
        router = Router()
        await router.start()
        return cls(access, router)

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
            self._warned, self._warned_since = set(), time.monotonic()
        if message not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)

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
