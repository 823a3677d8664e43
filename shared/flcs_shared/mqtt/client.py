"""One MQTT connection with one subscription. When it ends, make another.

Everything goes at QoS 0 and nothing is retained: the protocol has its own acknowledgements, and neither paho
nor the broker is left holding a message to send again by itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flcs_shared.mqtt.broker import Broker, BrokerError, LoginError, connect, new_client, refusal

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage
    from paho.mqtt.reasoncodes import ReasonCode

KEEPALIVE_S = 120


class Link:
    """Connects and subscribes, or raises BrokerError. The two callbacks run on paho's thread.

    The broker may refuse the topics in `also`.
    """

    def __init__(
        self,
        broker: Broker,
        topic: str,
        on_message: Callable[[str, bytes], None],
        on_end: Callable[[], None],
        *,
        also: Sequence[str] = (),
        timeout: float = 20,
    ) -> None:
        self._broker = broker
        self._topic, self._also = topic, also
        self._deliver = on_message
        self._on_end = on_end
        self._settled = threading.Event()
        self._ended = threading.Event()
        self._error: BrokerError | None = None
        self._thread: threading.Thread | None = None
        self._client = client = new_client(broker)
        client.on_connect = self._connected
        client.on_subscribe = self._subscribed
        client.on_message = self._received
        client.on_disconnect = self._disconnected
        connect(client, broker, keepalive=KEEPALIVE_S, timeout=timeout)
        client.loop_start()
        if not self._settled.wait(timeout) or not self.alive:
            self.close()
            raise self._error or BrokerError(
                f"The broker at {broker} did not accept the connection. Check the port, whether it needs "
                "mqtts://, and that this node is enrolled."
            )

    @property
    def alive(self) -> bool:
        # An exception ends paho's thread without a disconnect, and paho still calls itself connected.
        reading = self._thread is not None and self._thread.is_alive()
        return reading and self._error is None and not self._ended.is_set()

    def check(self) -> None:
        if not self.alive:
            raise BrokerError(
                f"The connection to {self._broker} was lost. If it recurs, check the network and broker."
            )

    def publish(self, topic: str, payload: bytes) -> None:
        self._client.publish(topic, payload)

    def close(self) -> None:
        """Give what was published a moment to leave, and disconnect."""
        self._client.disconnect()
        if self._thread:
            self._thread.join(1)

    def _connected(self, client: Client, _user: Any, _flags: Any, reason: ReasonCode, _props: Any) -> None:
        self._thread = threading.current_thread()
        if reason.is_failure:
            self._error = refusal(self._broker, reason)
            self._settled.set()
        else:
            client.subscribe([(topic, 0) for topic in (self._topic, *self._also)])

    def _subscribed(self, _client: Client, _user: Any, _mid: int, reasons: list[ReasonCode], _p: Any) -> None:
        if reasons[0].is_failure:
            who, remedy = "this login", "Use the name that was enrolled, or correct the broker's ACL."
            if self._broker.username is None:
                who = "a client with no login"
                remedy = "An enrolled name needs `flcs-edge join`, and the broker's mqtts:// address."
            self._error = LoginError(
                f"The broker at {self._broker} does not let {who} read {self._topic}. {remedy}"
            )
        self._settled.set()

    def _received(self, _client: Client, _user: Any, message: MQTTMessage) -> None:
        if not message.retain:
            self._deliver(message.topic, bytes(message.payload))

    def _disconnected(self, *_: Any) -> None:
        self._ended.set()
        self._settled.set()
        self._on_end()
