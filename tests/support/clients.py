"""A plain MQTT client that waits for the broker's answers."""

import os
import queue
import sys
import threading
from contextlib import contextmanager

import pytest
from paho.mqtt import client as paho_client

from flcs_shared.mqtt.broker import connect, new_client, refusal

PATIENCE = 60


@contextmanager
def as_nobody():
    """Sockets that are opened meanwhile belong to another account."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("needs root")
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)


def _mqtt5_client(broker):
    """As ChirpStack and Home Assistant connect."""
    client = paho_client.Client(
        paho_client.CallbackAPIVersion.VERSION2, protocol=paho_client.MQTTv5, reconnect_on_failure=False
    )
    if broker.username:
        client.username_pw_set(broker.username, broker.password)
    return client


class Client:
    def __init__(self, broker, *, prepare=lambda paho: None, keepalive=60, mqtt5=False):
        self.messages = queue.Queue()
        self.dropped = threading.Event()
        self._answers = queue.Queue()
        self.paho = _mqtt5_client(broker) if mqtt5 else new_client(broker)
        self.paho.on_connect = lambda _c, _u, _flags, reason, _p: self._answers.put(reason)
        self.paho.on_subscribe = lambda _c, _u, _mid, reasons, _p: self._answers.put(reasons[0])
        self.paho.on_publish = lambda _c, _u, _mid, reason, _p: self._answers.put(reason)
        self.paho.on_message = lambda _c, _u, message: self.messages.put((message.topic, message.payload))
        self.paho.on_disconnect = self._ended
        prepare(self.paho)
        connect(self.paho, broker, keepalive=keepalive, timeout=PATIENCE)
        threading.Thread(target=self.paho.loop_forever, daemon=True).start()
        reason = self._answer()
        if reason is None or reason.is_failure:
            raise refusal(broker, reason)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.paho.disconnect()

    def subscribe(self, topic):
        """Returns once the broker has answered or hung up. So does `publish`."""
        self.paho.subscribe(topic)
        self._answer()
        return self

    def publish(self, topic, payload, retain=False):
        self.paho.publish(topic, payload, qos=1, retain=retain)
        self._answer()

    def next(self):
        return self.messages.get(timeout=PATIENCE)

    def _answer(self):
        return self._answers.get(timeout=PATIENCE)

    def _ended(self, *_):
        self.dropped.set()
        self._answers.put(None)
