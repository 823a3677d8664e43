"""Whether a node's scene has left its model behind, judged by its latest audits against its first."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

from flcs_server.store import Store

GROUP = 4  # audits, which is the quantiser's cycle
RECENT, BASELINE, LEAST_BASELINE = 3, 8, 2  # groups
PSNR_FALL, GAIN_FALL = 2.0, 0.5  # dB


@dataclass(frozen=True)
class Fall:
    before: float
    now: float


def fall(values: Sequence[float], limit: float) -> Fall | None:
    """Whether each of the latest groups lies under all of the first, and `limit` under their median.

    A fall lasts until half of it is made up, and meanwhile no group joins the first.
    """
    groups = [fmean(values[at : at + GROUP]) for at in range(0, len(values) - GROUP + 1, GROUP)]
    first: list[float] = []
    found = None
    for end in range(LEAST_BASELINE + RECENT, len(groups) + 1):
        now = max(groups[end - RECENT : end])
        if not found:
            first = groups[: min(end - RECENT, BASELINE)]
        before = median_low(first)
        fallen = before - now >= limit / 2 if found else before - now >= limit and now < min(first)
        found = Fall(before, now) if fallen else None
    return found


def judge(store: Store, node: str) -> None:
    """Bring the node's verdict and its warning up to date. Only like settings are compared."""
    node_id = store.nodes.id(node)
    scored = "FROM audits a CROSS JOIN frames f ON f.id = a.frame WHERE a.node = ? AND psnr NOT NULL"
    settings = "model, refine, quality, f.width, f.height"
    latest = store.db.execute(
        f"SELECT run, time, {settings} {scored} ORDER BY a.id DESC", (node_id,)
    ).fetchone()
    if latest is None:
        return
    rows = store.db.execute(
        f"SELECT run, psnr, gain {scored} AND ({settings}) IS (?, ?, ?, ?, ?) ORDER BY a.id",
        (node_id, *latest[2:]),
    ).fetchall()
    # What the model adds to the plain image of the measurements moves far less with the light than PSNR does.
    words = "What the model adds to the measurements"
    if not (fallen := fall([gain for _, _, gain in rows if gain is not None], GAIN_FALL)):
        words, fallen = "True PSNR", fall([psnr for _, psnr, _ in rows], PSNR_FALL)
    mean = fmean(psnr for run, psnr, _ in rows if run == latest[0])
    store.db.execute(
        "INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?, ?)",
        (node_id, round(mean, 2), latest[1], bool(fallen)),
    )
    if fallen:
        store.nodes.report(
            node,
            "behind",
            f"The scene has left the model behind. {words} has fallen from {fallen.before:.1f} dB to "
            f"{fallen.now:.1f} dB or less. Run `flcs-server train --node {node}`, and roll the result out.",
        )
    else:
        store.db.execute("DELETE FROM problems WHERE node = ? AND kind = 'behind'", (node_id,))
