"""Ask whether the server answers and would take this node's frames. It stores nothing and costs no budget."""

import time
from contextlib import closing

from flcs_edge.errors import NoAnswerError, NodeRejectedError, UndeliveredError
from flcs_edge.identity import hardware_id
from flcs_edge.uplink.transport import MqttTransport, Transport
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import Broker
from flcs_shared.wire.protocol import PING, Pong, Reason


def refusal(reason: Reason, node: str) -> FlcsError:
    if reason is Reason.OTHER_HARDWARE:
        return NodeRejectedError(
            f"The name {node} belongs to another device, so this one keeps its frames. Enrol it under a name "
            f"of its own (`flcs-server enroll`, then `flcs-edge join`). If it replaces that device, run "
            f"`flcs-server rebind {node}` on the server."
        )
    if reason is Reason.DISK_FULL:
        return UndeliveredError(
            "The server's disk is full, so frames stay on this node. Free some space there."
        )
    return UndeliveredError(
        "The server cannot store frames, so they stay on this node. See the server's log."
    )


def greet(transport: Transport, node: str, timeout: float) -> Pong:
    """Ping, ever more slowly, until the server answers."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        transport.send(PING)
        until = start + min(2 * waited + timeout / 16, timeout)
        while message := transport.receive(until - time.monotonic()):
            if isinstance(message, Pong):
                return message
    raise NoAnswerError(node)


def probe(broker: Broker, node: str, timeout: float = 10) -> Pong:
    """The server's answer, which holds its time. Otherwise an FlcsError that names the cause and remedy."""
    with closing(MqttTransport(broker, node, timeout=timeout)) as transport:
        pong = greet(transport, node, timeout)
    if pong.hardware not in (None, bytes.fromhex(hardware_id())):
        raise refusal(Reason.OTHER_HARDWARE, node)
    if pong.reason:
        raise refusal(pong.reason, node)
    return pong
