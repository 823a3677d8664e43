"""Which classifier labels which of a node's regions. It owns the tables `classifiers` and `attachments`."""

import hashlib
from collections.abc import Sequence

from flcs_server.crop import labels, regions
from flcs_server.crop.labels import Attached
from flcs_server.store import Store
from flcs_server.times import iso
from flcs_shared.errors import InputError, ModelError
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.text import layout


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
        node_id = store.nodes.id(node)
        if not store.db.execute("SELECT 1 FROM attachments WHERE node = ?", (node_id,)).fetchone():
            raise InputError(f"{node} has no classifier. `flcs-server classify attach` gives it one.")
        if names:  # The other regions keep what they had by default.
            store.db.executemany(
                "INSERT OR IGNORE INTO attachments VALUES (?, ?, ?, ?, ?)",
                [(node_id, *found) for found in of_node(store, node)],
            )
            store.db.execute("DELETE FROM attachments WHERE node = ? AND region IS NULL", (node_id,))
        _settle(store, node, _release(store, node, names))


def of_node(store: Store, node: str) -> list[Attached]:
    return list(labels.attached(store, store.nodes.id(node)).values())


def classifier_file(store: Store, classifier: str) -> bytes:
    row = store.db.execute("SELECT data FROM classifiers WHERE id = ?", (classifier,)).fetchone()
    if row is None:
        raise ModelError("The node's classifier is no longer in the store. Attach it again.")
    return bytes(row[0])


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
        [name or "(whole frame)", file, *latest.get(name, "---")] for name, _, file, _ in of_node(store, node)
    ]
    if not rows:
        return f"{node} has no classifier."
    waiting = labels.waiting(store, node)
    table = layout([["region", "classifier", "label", "confidence", "time"], *rows])
    return table + (f"\n{waiting} labels wait for `flcs-server listen`." if waiting else "")


def _release(store: Store, node: str, names: Sequence[str]) -> dict[int, Attached]:
    """Returns what was attached."""
    node_id = store.nodes.id(node)
    before = labels.attached(store, node_id)
    for name in names:
        regions.named(store, node, name)
        store.db.execute("DELETE FROM attachments WHERE node = ? AND region = ?", (node_id, name))
    if not names:
        store.db.execute("DELETE FROM attachments WHERE node = ?", (node_id,))
    return before


def _settle(store: Store, node: str, before: dict[int, Attached]) -> None:
    node_id = store.nodes.id(node)
    labels.requeue(store, node_id, before)
    store.db.execute("DELETE FROM classifiers WHERE id NOT IN (SELECT classifier FROM attachments)")
    store.nodes.resolve(node_id, "classifier")
