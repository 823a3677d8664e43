"""The state of the fleet, with its audits and rollouts.

It reads counters, so its cost does not grow with the number of frames.
"""

import time
from dataclasses import asdict, dataclass

from flcs_server.alerts.record import Alert, open_by_node
from flcs_server.audits import drift
from flcs_server.ingest import offers
from flcs_server.store import Store, streams
from flcs_server.store.folder import read_trouble
from flcs_server.store.nodes import Problem, StoredNode
from flcs_server.store.streams import Gap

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
    verdicts = drift.verdicts(store)
    rollouts = {name: _progress(offer) for name, offer in offers.under_way(store).items()}
    statuses = {name: ModelStatus(None, None, False, text) for name, text in rollouts.items()}
    return statuses | {name: ModelStatus(*verdict, rollouts.get(name)) for name, verdict in verdicts.items()}


def _progress(offer: offers.StoredOffer) -> str:
    if offer.held is None:
        return f"to hear of model {offer.model} with its next frame"
    if offer.held < offer.size:
        return f"downloading model {offer.model}: {100 * offer.held // offer.size}%"
    return f"changing to model {offer.model} at its next frame"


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
    problems, missing = store.nodes.problems(time.time() - _PROBLEM_LIFE_S), streams.missing(store)
    alerts, upkeep = open_by_node(store), model_statuses(store)
    nodes = {
        node.name: NodeStatus(
            received=node.received,
            reconstructed=node.reconstructed,
            needs_model=node.needs_model,
            undecodable=node.undecodable,
            pending=node.pending,
            missing=missing.get(node.id, 0),
            bytes=node.bytes,
            last_seen=node.last_seen,
            last_stored=node.last_stored,
            health=_health(node) if node.health_packet else None,
            gaps=streams.latest_gaps(store, node.id, LISTED_GAPS) if node.id in missing else [],
            problems=problems.get(node.id, []),
            alerts=alerts.get(node.name, []),
            upkeep=upkeep.get(node.name),
        )
        for node in store.nodes.all()
    }
    return FleetStatus(nodes, read_trouble(store.data))


def _health(node: StoredNode) -> dict[str, object]:
    health = node.health
    words = {"activity": health.activity.words, "doubtful_clock": node.doubtful_clock}
    return asdict(health) | words | {"time": node.health_time}
