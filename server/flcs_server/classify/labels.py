"""The labels of stored frames. This module needs neither torch nor scikit-learn."""

from typing import NamedTuple

from flcs_server.store import Store


class Label(NamedTuple):
    """`region` is a name, and is empty for the whole frame. `confidence` is 0..1."""

    region: str
    label: str
    confidence: float
    time: int
    frame: int


# A node's regions come first in the join, so that each costs one look-up however long its history is.
_OF_EACH_REGION = """
    SELECT r.name, l.label, l.confidence, l.time, l.frame
    FROM (SELECT 0 AS id, '' AS name UNION ALL SELECT id, name FROM regions WHERE node = {node}) r
    CROSS JOIN labels l ON l.node = {node} AND l.region = r.id AND (l.time, l.frame) = ({which})
    {where} ORDER BY r.id"""


def latest(store: Store, node: str) -> list[Label]:
    """The newest label of each of the node's regions that has a classifier."""
    query = _OF_EACH_REGION.format(
        node="?1",
        which="SELECT time, frame FROM labels WHERE node = ?1 AND region = r.id "
        "ORDER BY time DESC, frame DESC LIMIT 1",
        where="WHERE r.id IN (SELECT region FROM attached WHERE node = ?1)",
    )
    return [Label(*row) for row in store.db.execute(query, (store.nodes.id(node),))]


def of_frame(store: Store, frame: int) -> list[Label]:
    """The labels of the frame with this id."""
    query = _OF_EACH_REGION.format(
        node="(SELECT node FROM frames WHERE id = ?1)",
        which="SELECT time, id FROM frames WHERE id = ?1",
        where="",
    )
    return [Label(*row) for row in store.db.execute(query, (frame,))]


def attached(store: Store, node_id: int) -> set[tuple[int, str, float]]:
    """(region, classifier, since) for each of the node's regions that has a classifier."""
    return set(store.db.execute("SELECT region, classifier, since FROM attached WHERE node = ?", (node_id,)))


def waiting(store: Store, node: str) -> int:
    """How many labels the node's regions still lack."""
    query = "SELECT count(*) FROM unlabelled WHERE node = ?"
    return int(store.db.execute(query, (store.nodes.id(node),)).fetchone()[0])
