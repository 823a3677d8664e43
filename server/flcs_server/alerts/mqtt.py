"""Alerts, and Home Assistant's messages, on an MQTT connection of their own."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flcs_server.access import topics
from flcs_server.alerts import record
from flcs_server.store import Store
from flcs_shared.mqtt.broker import Broker, BrokerError, UnreachableError, connect, new_client

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage

_ANSWER_S = 20


class Publisher:
    """Connects when it first has something to say. It runs paho's loop itself, on the caller's thread."""

    def __init__(self, store: Store, broker: Broker, *, home_assistant: bool) -> None:
        self._store, self._broker = store, broker
        self._client: Client | None = None
        self._discovery = None
        if home_assistant:
            from flcs_server.alerts.home_assistant import Discovery

            self._discovery = Discovery(store)

    def step(self) -> None:
        if self._client and self._client.loop(0):
            self._drop()
        for notice in record.waiting(self._store, "mqtt"):
            self._publish(topics.alert(notice.node), notice.body)
        if self._discovery:
            self._connected()
            for topic, payload in self._discovery.news():
                self._publish(topic, payload)

    def close(self) -> None:
        if self._client and self._discovery:
            self._client.publish(topics.SERVER_STATUS, b"offline")
        self._drop()

    def _drop(self) -> None:
        client, self._client = self._client, None
        if client:
            client.disconnect()

    def _publish(self, topic: str, payload: bytes) -> None:
        client = self._connected()
        sent = client.publish(topic, payload, qos=1)
        self._wait(client, lambda: not sent.rc and sent.is_published())

    def _connected(self) -> Client:
        if self._client is None:
            client = new_client(self._broker)
            if self._discovery:
                client.will_set(topics.SERVER_STATUS, b"offline")
                client.on_message = self._received
            try:
                connect(client, self._broker)
            except UnreachableError as error:
                raise BrokerError(error.cause) from None
            self._client = client
            self._wait(client, client.is_connected)
            if self._discovery:
                client.subscribe(topics.HOME_ASSISTANT_STATUS)
                self._discovery.forget()
        return self._client

    def _wait(self, client: Client, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ANSWER_S
        while not done():
            if client.loop(0.2) or time.monotonic() > deadline:
                self._drop()
                raise BrokerError(f"The broker at {self._broker} refused the login, or hung up.")

    def _received(self, _client: Client, _user: Any, message: MQTTMessage) -> None:
        if self._discovery and message.payload == b"online":
            self._discovery.forget()
