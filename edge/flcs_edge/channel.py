"""The node's way to the server: messages out, protocol messages in."""

import logging
import queue
import time
from contextlib import suppress
from typing import Protocol

from flcs_shared import protocol, topics
from flcs_shared.connection import Broker
from flcs_shared.errors import PacketError
from flcs_shared.link import Link

log = logging.getLogger(__name__)


class Channel(Protocol):
    """May lose messages. Both calls raise BrokerError once it has ended."""

    def send(self, message: bytes) -> None: ...

    def receive(self, timeout: float) -> protocol.Message | None: ...

    def close(self) -> None: ...


class MqttChannel:
    def __init__(self, broker: Broker, node: str, *, timeout: float = 20) -> None:
        self._topic = topics.up(node)
        self._inbox: queue.Queue[bytes | None] = queue.Queue(1024)
        self._link = Link(
            broker,
            topics.down(node),
            lambda _, data: self._put(data),
            lambda: self._put(None),
            timeout=timeout,
        )

    def send(self, message: bytes) -> None:
        self._link.check()
        self._link.publish(self._topic, message)

    def receive(self, timeout: float) -> protocol.Message | None:
        deadline = time.monotonic() + timeout
        while True:
            if self._inbox.empty():
                self._link.check()
            try:
                if data := self._inbox.get(timeout=max(deadline - time.monotonic(), 0)):
                    return protocol.parse(data)
            except queue.Empty:
                return None
            except PacketError as error:
                log.debug("Ignored a message from the broker: %s", error)

    def close(self) -> None:
        self._link.close()

    def _put(self, data: bytes | None) -> None:
        with suppress(queue.Full):
            self._inbox.put_nowait(data and data[:1024])
