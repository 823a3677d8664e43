"""Whether a node's scene has left its model behind, judged by its latest runs of audits against its first."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from flcs_server.store import Store

RECENT, BASELINE, LEAST_BASELINE = 3, 5, 2  # runs
PSNR_FALL, GAIN_FALL = 2.0, 0.5  # dB


@dataclass(frozen=True)
class Run:
    time: int
    psnr: float
    gain: float | None
    """What the model adds to the plain image of the measurements. It moves less with the light than PSNR."""


def fall(runs: Sequence[Run], *, warned: bool = False) -> str | None:
    """In words, what has fallen in every one of the latest runs. A warning stands until half is made up."""
    first, latest = runs[:-RECENT][:BASELINE], runs[-RECENT:]
    if len(first) < LEAST_BASELINE:
        return None
    for name, words, limit in (
        ("gain", "What the model adds to the measurements", GAIN_FALL),
        ("psnr", "True PSNR", PSNR_FALL),
    ):
        before, now = ([getattr(run, name) for run in some] for some in (first, latest))
        if None not in before + now and median_low(before) - max(now) >= (limit / 2 if warned else limit):
            return f"{words} has fallen from {median_low(before):.1f} dB to {max(now):.1f} dB or less"
    return None


def judge(store: Store, node: str) -> None:
    """Bring the node's verdict and its warning up to date. Only like settings are compared."""
    node_id = store.node_id(node)
    scored = "FROM audits a CROSS JOIN frames f ON f.id = a.frame WHERE a.node = ? AND psnr NOT NULL"
    settings = "model, refine, quality, f.width, f.height"
    latest = store.db.execute(f"SELECT {settings} {scored} ORDER BY a.id DESC", (node_id,)).fetchone()
    if latest is None:
        return
    rows = store.db.execute(
        f"SELECT max(time), avg(psnr), avg(gain) {scored} AND ({settings}) IS (?, ?, ?, ?, ?) "
        "GROUP BY run ORDER BY run",
        (node_id, *latest),
    )
    runs = [Run(*row) for row in rows]
    warned = store.db.execute("SELECT 1 FROM verdicts WHERE node = ? AND behind", (node_id,)).fetchone()
    fallen = fall(runs, warned=bool(warned))
    store.db.execute(
        "INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?, ?)",
        (node_id, round(runs[-1].psnr, 2), runs[-1].time, fallen is not None),
    )
    if fallen:
        remedy = f"Train on its audits with `flcs-server train --node {node}`, and roll the result out."
        store.report(node, "behind", f"The scene has left the model behind. {fallen}. {remedy}")
    else:
        store.db.execute("DELETE FROM problems WHERE node = ? AND kind = 'behind'", (node_id,))
