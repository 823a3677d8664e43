"""The state of the fleet. It reads counters, so its cost does not grow with the number of frames."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from flcs_server.alerts.record import Alert, open_now
from flcs_server.store import Store
from flcs_server.store.space import read_trouble
from flcs_server.upkeep.summary import Upkeep, fleet_upkeep
from flcs_shared.health import Health
from flcs_shared.packet import Flag, Packet

LISTED_GAPS = 10
_PROBLEM_LIFE_S = 7 * 86_400


@dataclass(frozen=True)
class Gap:
    stream: str
    first: int
    count: int
    noticed: float


@dataclass(frozen=True)
class Problem:
    kind: str
    count: int
    time: float
    text: str


@dataclass(frozen=True)
class NodeStatus:
    """`received` is the sum of `reconstructed`, `pending`, `needs_model` and `undecodable`."""

    received: int
    reconstructed: int
    needs_model: int
    undecodable: int
    pending: int
    missing: int
    bytes: int
    last_seen: float | None
    last_stored: float | None
    health: dict[str, object] | None
    gaps: list[Gap]
    problems: list[Problem]
    alerts: list[Alert]
    """Those that are open."""
    upkeep: Upkeep | None


@dataclass(frozen=True)
class FleetStatus:
    nodes: dict[str, NodeStatus]
    trouble: str | None
    """Why `listen` is not acknowledging, if it is not."""


def fleet_status(store: Store) -> FleetStatus:
    problems: dict[int, list[Problem]] = {}
    for node, *problem in store.db.execute(
        "SELECT node, kind, count, time, text FROM problems WHERE time > ? ORDER BY time",
        (time.time() - _PROBLEM_LIFE_S,),
    ):
        problems.setdefault(node, []).append(Problem(*problem))
    alerts: dict[str, list[Alert]] = {}
    for alert in open_now(store):
        alerts.setdefault(alert.node, []).append(alert)
    nodes, upkeep = {}, fleet_upkeep(store)
    for node, name, health, health_time, *counts in store.db.execute(
        "SELECT id, name, health, health_time, received, reconstructed, needs_model, undecodable, "
        "received - reconstructed - needs_model - undecodable, "
        "(SELECT coalesce(sum(end - first), 0) FROM gaps WHERE node = nodes.id), "
        "bytes, last_seen, last_stored FROM nodes ORDER BY name"
    ).fetchall():
        values: list[Any] = [
            *counts,
            _health(health, health_time),
            _gaps(store, node),
            problems.get(node, []),
            alerts.get(name, []),
            upkeep.get(name),
        ]
        nodes[name] = NodeStatus(*values)
    return FleetStatus(nodes, read_trouble(store.data))


def _health(data: bytes | None, received: float) -> dict[str, object] | None:
    if data is None:
        return None
    packet = Packet.from_bytes(data)
    health = Health.from_bytes(packet.body)
    return asdict(health) | {
        "activity": health.activity.words,
        "doubtful_clock": Flag.DOUBTFUL_CLOCK in packet.flags,
        "time": received,
    }


def _gaps(store: Store, node: int) -> list[Gap]:
    rows = store.db.execute(
        "SELECT printf('%08x', label), first, end - first, noticed "
        "FROM gaps g JOIN streams s ON s.id = g.stream WHERE g.node = ? ORDER BY noticed DESC LIMIT ?",
        (node, LISTED_GAPS),
    )
    return [Gap(*row) for row in rows]
