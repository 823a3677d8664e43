"""What `status` and the dashboard show of audits and rollouts."""

from dataclasses import dataclass

from flcs_server.span import ALWAYS
from flcs_server.store import Store


@dataclass(frozen=True)
class Upkeep:
    psnr: float | None
    """True PSNR in dB: the mean of the latest run of audits."""
    audited: int | None
    behind: bool
    """The scene has left the model behind. The node's problems say how."""
    rollout: str | None
    """How far a change of sampler is, while one is under way."""


def fleet_upkeep(store: Store) -> dict[str, Upkeep]:
    """For each node that has been audited or is changing its sampler."""
    rows = store.db.execute(
        "SELECT name, psnr, time, behind, model, held, size FROM nodes n "
        "LEFT JOIN verdicts v ON v.node = n.id LEFT JOIN offers o ON o.node = n.id "
        "WHERE n.id IN (SELECT node FROM verdicts UNION SELECT node FROM offers)"
    )
    return {
        name: Upkeep(psnr, time, bool(behind), model and _progress(model, held, size))
        for name, psnr, time, behind, model, held, size in rows
    }


def psnr_series(
    store: Store, node: str, since: float = ALWAYS.since, until: float = ALWAYS.until
) -> list[tuple[int, float]]:
    """The time and true PSNR of each run of audits, oldest first."""
    return store.db.execute(
        "SELECT max(f.time), round(avg(psnr), 2) FROM audits a CROSS JOIN frames f ON f.id = a.frame "
        "WHERE a.node = ? AND psnr NOT NULL AND f.time >= ? AND f.time < ? GROUP BY run ORDER BY 1",
        (store.node_id(node), since, until),
    ).fetchall()


def _progress(model: str, held: int | None, size: int) -> str:
    if held is None:
        return f"to hear of model {model} with its next frame"
    if held < size:
        return f"downloading model {model}: {100 * held // size}%"
    return f"changing to model {model} at its next frame"
