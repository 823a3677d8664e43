"""One client's connection, as amqtt reads and writes it: whole packets, within limits and the ACL."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import cached_property
from typing import Any

from amqtt.adapters import BufferReader, ReaderAdapter, StreamReaderAdapter, WriterAdapter
from amqtt.errors import AMQTTError, MQTTError, NoDataError
from amqtt.mqtt import packet_class
from amqtt.mqtt.packet import DISCONNECT, PUBLISH, MQTTFixedHeader
from amqtt.mqtt.publish import PublishPacket
from amqtt.mqtt.subscribe import SubscribePacket

from flcs_server.access.accounts import is_trusted
from flcs_shared.mqtt import topics
from flcs_shared.mqtt.broker import MAX_MESSAGE_BYTES

MAX_CONTROL_BYTES = 4096  # any packet but PUBLISH
MAX_WAITING = 16  # messages read from a client and not yet routed
MAX_UNREAD_BYTES = 32 * MAX_MESSAGE_BYTES  # for a client that has stopped reading
_END = b"\0"

BROKEN = (OSError, EOFError, AMQTTError, MQTTError, NoDataError)
"""What a dropped, silent or garbled connection raises."""


class RefusedError(Exception):
    """A client did something that ends its connection. The message completes "Disconnected X: it ..."."""


class Client(ReaderAdapter, WriterAdapter):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, warn: Callable[[str], None]
    ) -> None:
        self.node: str | None = None
        """The node whose topics alone this client may use. None for the server and for guests."""
        self.idle_limit: float | None = None
        self.waiting: Callable[[], int] = lambda: 0
        """How many of this client's messages the broker has yet to route."""
        self._reader = reader
        self._writer = writer
        self._warn = warn
        self._packet = BufferReader(b"")
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(self) -> tuple[MQTTFixedHeader, bytes]:
        """The next packet from the socket. Its size is checked before its body is read."""
        async with asyncio.timeout(self.idle_limit):
            header = await MQTTFixedHeader.from_stream(StreamReaderAdapter(self._reader))
        if header is None:
            raise EOFError
        limit = MAX_MESSAGE_BYTES if header.packet_type == PUBLISH else MAX_CONTROL_BYTES
        if header.remaining_length > limit:
            raise RefusedError(f"sent a packet of over {limit:,} bytes")
        body = bytearray()
        while len(body) < header.remaining_length:  # a slow link is not idle while bytes still arrive
            async with asyncio.timeout(self.idle_limit):
                chunk = await self._reader.read(header.remaining_length - len(body))
            if not chunk:
                raise EOFError
            body += chunk
        return header, bytes(body)

    def hand_over(self, packet: bytes) -> None:
        """Make `packet` the next thing that amqtt reads."""
        self._packet = BufferReader(packet)

    def abort(self) -> None:
        self._writer.transport.abort()

    async def read(self, n: int = -1) -> bytes:
        data = await self._packet.read(n)
        if data or n == 0:
            return data
        await self._routed(MAX_WAITING)
        try:
            header, body = await self.receive()
            await self._check(header, body)
        except (RefusedError, *BROKEN) as error:
            if isinstance(error, RefusedError):
                self._warn(f"Disconnected {self.node or 'a local client'}: it {error}.")
            header, body = MQTTFixedHeader(DISCONNECT), b""
        if header.packet_type == DISCONNECT:
            await self._routed(0)  # amqtt would drop what is still waiting
        self.hand_over(header.to_bytes() + body)
        return await self._packet.read(n)

    async def _routed(self, most: int) -> None:
        """Give the other clients a turn, and hold this one back while it is ahead of the broker."""
        await asyncio.sleep(0)
        while self.waiting() > most:
            await asyncio.sleep(0.001)

    async def _check(self, header: MQTTFixedHeader, body: bytes) -> None:
        if self.node is None:
            return
        # amqtt reads what a packet's type calls for, whatever its length, and takes what follows for the next
        # packet, which nothing would have checked. So it must stop exactly at the end of this one.
        stream = BufferReader(body + _END)
        kind: Any = packet_class(header)
        packet = await kind.from_stream(stream, header)
        if await stream.read() != _END:
            raise RefusedError("sent a malformed packet")
        if isinstance(packet, PublishPacket):
            if packet.topic_name != topics.up(self.node):
                raise RefusedError("published outside its own topics")
            if packet.qos not in (0, 1):  # amqtt would hold any number of them until they are released
                raise RefusedError("published at QoS 2")
        elif isinstance(packet, SubscribePacket):
            filters = [name for name, _ in packet.payload.topics] if packet.payload else []
            if any(name != topics.down(self.node) for name in filters):
                raise RefusedError("subscribed outside its own topics")

    def feed_eof(self) -> None:
        self.abort()

    def write(self, data: bytes) -> None:
        """Queue one whole packet. Like Mosquitto, drop messages for a client that is far behind."""
        if self._writer.is_closing():
            return
        unread = self._writer.transport.get_write_buffer_size()
        if unread > 2 * MAX_UNREAD_BYTES:
            self.abort()
        elif unread < MAX_UNREAD_BYTES or data[0] >> 4 != PUBLISH:
            self._writer.write(data)

    async def drain(self) -> None:
        """Never wait for a reader: `write` bounds the memory."""

    async def close(self) -> None:
        if not self._writer.is_closing():  # closing asyncio's TLS transport twice breaks its other methods
            self._writer.close()

    def get_peer_info(self) -> tuple[str, int]:
        peer: Any = self._writer.get_extra_info("peername") or ("unknown", 0)
        return peer[0], peer[1]

    @cached_property
    def trusted(self) -> bool:
        return is_trusted(self.get_peer_info(), self._writer.get_extra_info("sockname"))

    def get_ssl_info(self) -> ssl.SSLObject | None:
        return None
