"""Gives a node a model, and takes it back. No model ever leaves the store, so every frame stays readable."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flcs_server.ingest import offers
from flcs_server.store import Store
from flcs_shared.codec.body import FrameFormat, read_format
from flcs_shared.errors import InputError
from flcs_shared.storage.sqlite import transaction

if TYPE_CHECKING:
    from flcs_model.model import Model


@dataclass(frozen=True)
class Standing:
    """What a node uses, or will once its rollout is through."""

    sampler: str
    model: str
    size: tuple[int, int]
    fixed: str | None
    """The sampler that a node on a one-way link has, and so must keep."""

    def check_reach(self, sampler: str) -> None:
        if self.fixed not in (None, sampler):
            raise InputError(
                "Its link is one way, so no sampler can be sent to it. Change its sampler on the node, or "
                "roll out a decoder from `flcs-server train --keep-sampler`."
            )


def choose_nodes(store: Store, named: list[str], everyone: bool) -> list[str]:
    if bool(named) == everyone:
        raise InputError("Say which nodes: give --node NAME for each, or else --all.")
    for name in named:
        store.nodes.id(name)
    query = "SELECT name FROM nodes WHERE received ORDER BY name"
    return list(dict.fromkeys(named)) or [name for (name,) in store.db.execute(query)]


def standing(store: Store, node: str) -> Standing:
    """Raises InputError for a node whose model cannot be changed from here."""
    node_id = store.nodes.id(node)
    one_way = store.db.execute("SELECT 1 FROM one_way_nodes WHERE node = ?", (node_id,)).fetchone()
    form = _latest_format(store, node_id)
    offered = store.db.execute("SELECT sampler FROM offers WHERE node = ?", (node_id,)).fetchone()
    sampler = offered[0] if offered else form.sampler_id
    if (model := store.models.for_sampler(sampler, node)) is None:
        raise InputError(
            f"The store lacks the model of its sampler {sampler}. Run `flcs-server add-model` first."
        )
    return Standing(sampler, model, (form.width, form.height), form.sampler_id if one_way else None)


def roll_out(store: Store, node: str, model: Model) -> bool:
    """Returns whether the node has a sampler to fetch."""
    with transaction(store.db):
        now = standing(store, node)
        now.check_reach(model.sampler.id)
        before = now.sampler
        store.models.keep(model)
        store.db.execute(
            "INSERT INTO rollouts (node, model, sampler, before, time) VALUES (?, ?, ?, ?, ?)",
            (store.nodes.id(node), model.id, model.sampler.id, before, time.time()),
        )
        store.db.execute("DELETE FROM problems WHERE node = ? AND kind = 'rollout'", (store.nodes.id(node),))
        if before != model.sampler.id:
            offers.offer(store, node, model.id)
    return before != model.sampler.id


def roll_back(store: Store, node: str) -> tuple[str, bool]:
    """Undo the node's last rollout. Returns the model that it has then, and whether its sampler changes."""
    with transaction(store.db):
        now = standing(store, node)
        row = store.db.execute(
            "SELECT id, sampler, before FROM rollouts WHERE node = ? AND undone IS NULL ORDER BY id DESC",
            (store.nodes.id(node),),
        ).fetchone()
        if row is None:
            raise InputError("It has no rollout to undo.")
        rollout, sampler, before = row
        store.db.execute("UPDATE rollouts SET undone = ? WHERE id = ?", (time.time(), rollout))
        changes = now.sampler == sampler != before  # One that was since given another by hand keeps that.
        model = str(store.models.for_sampler(before if changes else now.sampler, node))
        if changes:
            now.check_reach(before)
            offers.offer(store, node, model)
    return model, changes


def rolled_out(store: Store) -> list[tuple[str, str, float, bool]]:
    """Each node's last rollout: the node, the model, its time, and whether it has been undone."""
    return store.db.execute(
        "SELECT name, model, coalesce(undone, time), undone NOT NULL FROM rollouts r "
        "JOIN nodes n ON n.id = r.node WHERE r.id IN (SELECT max(id) FROM rollouts GROUP BY node) ORDER BY 1"
    ).fetchall()


def _latest_format(store: Store, node: int) -> FrameFormat:
    query = "SELECT id FROM streams WHERE node = ? AND NOT audits ORDER BY id DESC"
    for (stream,) in store.db.execute(query, (node,)).fetchall():
        for key in store.frames.select(
            "f.stream = ? AND f.kind = 0 ORDER BY f.sequence DESC LIMIT 1", stream
        ):
            return read_format(store.frames.packet(key).body)
    raise InputError("It has sent no key frame yet, so its sampler is not known. Wait for its first frame.")
