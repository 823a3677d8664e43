"""Which classifier labels which of a node's regions."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from flcs_server.classify import labels
from flcs_server.crop import regions
from flcs_server.crop.traits import Light
from flcs_server.store import Store
from flcs_server.times import iso
from flcs_shared.errors import InputError
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.text import layout


class Attachment(NamedTuple):
    """`region` is a name, and is empty for the whole frame. `file` is the name that the classifier had."""

    region: str
    classifier: str
    file: str


def attach(
    store: Store, node: str, data: bytes, file: str, names: Sequence[str] = (), *, since: float = 0
) -> None:
    """Copy a classifier into the store, to label frames from `since` on. Its labels replace any others.

    With no `names` it takes every named region, later ones too, or the whole frame of a node that has none.
    """
    classifier = hashlib.sha256(data).hexdigest()[:16]
    wanted: Sequence[str | None] = names or (None,)
    with transaction(store.db):
        before = _release(store, node, names)
        store.db.execute("INSERT OR IGNORE INTO classifiers VALUES (?, ?)", (classifier, data))
        store.db.executemany(
            "INSERT OR REPLACE INTO attachments VALUES (?, ?, ?, ?, ?)",
            [(store.nodes.id(node), name, classifier, file, since) for name in wanted],
        )
        _settle(store, node, before)


def detach(store: Store, node: str, names: Sequence[str] = ()) -> None:
    """Stop labelling the regions, or all of them, and delete their labels."""
    with transaction(store.db):
        rows = store.db.execute("SELECT count(*) FROM attachments WHERE node = ?", (store.nodes.id(node),))
        if not rows.fetchone()[0]:
            raise InputError(f"{node} has no classifier. `flcs-server classify attach` gives it one.")
        if names:  # The other regions keep what they had by default.
            store.db.execute(
                "INSERT OR IGNORE INTO attachments SELECT node, name, classifier, file, since FROM attached "
                "WHERE node = ?",
                (store.nodes.id(node),),
            )
            store.db.execute(
                "DELETE FROM attachments WHERE node = ? AND region IS NULL", (store.nodes.id(node),)
            )
        _settle(store, node, _release(store, node, names))


def of_node(store: Store, node: str) -> list[Attachment]:
    query = "SELECT name, classifier, file FROM attached WHERE node = ? ORDER BY region"
    return [Attachment(*row) for row in store.db.execute(query, (store.nodes.id(node),))]


def render(store: Store, node: str) -> str:
    """Each region's classifier and latest label."""
    latest = {
        found.region: [
            found.label,
            "-" if found.label == "unknown" else f"{found.confidence:.0%}",
            iso(found.time),
        ]
        for found in labels.latest(store, node)
    }
    rows = [
        [name or "(whole frame)", file, *latest.get(name, "---")] for name, _, file in of_node(store, node)
    ]
    if not rows:
        return f"{node} has no classifier."
    waiting = labels.waiting(store, node)
    table = layout([["region", "classifier", "label", "confidence", "time"], *rows])
    return table + (f"\n{waiting} labels wait for `flcs-server listen`." if waiting else "")


def _release(store: Store, node: str, names: Sequence[str]) -> set[tuple[int, str, float]]:
    """Returns what was attached."""
    node_id = store.nodes.id(node)
    before = labels.attached(store, node_id)
    for name in names:
        regions.named(store, node, name)
        store.db.execute("DELETE FROM attachments WHERE node = ? AND region = ?", (node_id, name))
    if not names:
        store.db.execute("DELETE FROM attachments WHERE node = ?", (node_id,))
    return before


def _settle(store: Store, node: str, before: set[tuple[int, str, float]]) -> None:
    """Where a region's classifier has changed, its labels go and its history is queued."""
    db, node_id = store.db, store.nodes.id(node)
    now = labels.attached(store, node_id)
    kept = json.dumps([region for region, _, _ in before & now])
    for table in ("labels", "unlabelled"):
        others = "region NOT IN (SELECT value FROM json_each(?))"
        db.execute(f"DELETE FROM {table} WHERE node = ? AND {others}", (node_id, kept))
    db.executemany(
        "INSERT INTO unlabelled SELECT node, time, frame, region FROM traits "
        "WHERE node = ? AND region = ? AND time >= ? AND light = ?",
        [(node_id, region, since, Light.DAY) for region, _, since in now - before],
    )
    db.execute("DELETE FROM classifiers WHERE id NOT IN (SELECT classifier FROM attachments)")
    db.execute("DELETE FROM problems WHERE node = ? AND kind = 'classifier'", (node_id,))
