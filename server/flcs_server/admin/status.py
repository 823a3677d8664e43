"""The state of the fleet, with its audits and rollouts.

It reads counters, so its cost does not grow with the number of frames.
"""

import time
from dataclasses import asdict, dataclass
from typing import Any

from flcs_server.alerts.record import Alert, open_now
from flcs_server.store import Store
from flcs_server.store.folder import read_trouble
from flcs_server.times import ALWAYS
from flcs_shared.wire.health import Health
from flcs_shared.wire.packet import Flag, Packet

LISTED_GAPS = 10
_PROBLEM_LIFE_S = 7 * 86_400


@dataclass(frozen=True)
class ModelStatus:
    psnr: float | None
    """True PSNR in dB: the mean of the latest run of audits."""
    audited: int | None
    behind: bool
    """The scene has left the model behind. The node's problems say how."""
    rollout: str | None
    """How far a change of sampler is, while one is under way."""


def model_statuses(store: Store) -> dict[str, ModelStatus]:
    """For each node that has been audited or is changing its sampler."""
    rows = store.db.execute(
        "SELECT name, psnr, time, behind, model, held, size FROM nodes n "
        "LEFT JOIN verdicts v ON v.node = n.id LEFT JOIN offers o ON o.node = n.id "
        "WHERE n.id IN (SELECT node FROM verdicts UNION SELECT node FROM offers)"
    )
    return {
        name: ModelStatus(psnr, time, bool(behind), model and _progress(model, held, size))
        for name, psnr, time, behind, model, held, size in rows
    }


def psnr_series(
    store: Store, node: str, since: float = ALWAYS.since, until: float = ALWAYS.until
) -> list[tuple[int, float]]:
    """The time and true PSNR of each run of audits, oldest first."""
    return store.db.execute(
        "SELECT max(f.time), round(avg(psnr), 2) FROM audits a CROSS JOIN frames f ON f.id = a.frame "
        "WHERE a.node = ? AND psnr NOT NULL AND f.time >= ? AND f.time < ? GROUP BY run ORDER BY 1",
        (store.nodes.id(node), since, until),
    ).fetchall()


def _progress(model: str, held: int | None, size: int) -> str:
    if held is None:
        return f"to hear of model {model} with its next frame"
    if held < size:
        return f"downloading model {model}: {100 * held // size}%"
    return f"changing to model {model} at its next frame"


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
    upkeep: ModelStatus | None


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
    nodes, upkeep = {}, model_statuses(store)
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
