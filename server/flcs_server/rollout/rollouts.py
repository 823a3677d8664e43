"""Gives a node a model, and takes it back. No model ever leaves the store, so every frame stays readable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from flcs_server.ingest import offers
from flcs_server.store import Store, streams
from flcs_shared.codec.body import read_format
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
        raise InputError("Say which nodes: give `node` NAME for each, or else `all`.", "node", "all")
    for name in named:
        store.nodes.id(name)
    return list(dict.fromkeys(named)) or [node.name for node in store.nodes.all() if node.received]


def standing(store: Store, node: str) -> Standing:
    """Raises InputError for a node whose model cannot be changed from here."""
    node_id = store.nodes.id(node)
    if (key := streams.last_key(store, node_id)) is None:
        raise InputError(
            "It has sent no key frame yet, so its sampler is not known. Wait for its first frame."
        )
    form, offered = read_format(store.frames.packet(key).body), offers.standing(store, node_id)
    sampler = offered.sampler if offered else form.sampler_id
    if (model := store.models.for_sampler(sampler, node)) is None:
        raise InputError(
            f"The store lacks the model of its sampler {sampler}. Run `flcs-server add-model` first."
        )
    fixed = form.sampler_id if streams.is_one_way(store, node_id) else None
    return Standing(sampler, model, (form.width, form.height), fixed)


def roll_out(store: Store, node: str, model: Model) -> bool:
    """Returns whether the node has a sampler to fetch."""
    with transaction(store.db):
        now = standing(store, node)
        now.check_reach(model.sampler.id)
        node_id, before = store.nodes.id(node), now.sampler
        store.models.roll_out(node_id, model, before)
        store.nodes.resolve(node_id, "rollout")
        if before != model.sampler.id:
            offers.offer(store, node, model.id)
    return before != model.sampler.id


def roll_back(store: Store, node: str) -> tuple[str, bool]:
    """Undo the node's last rollout. Returns the model that it has then, and whether its sampler changes."""
    with transaction(store.db):
        now = standing(store, node)
        if not (undone := store.models.roll_back(store.nodes.id(node))):
            raise InputError("It has no rollout to undo.")
        sampler, before = undone
        changes = now.sampler == sampler != before  # One that was since given another by hand keeps that.
        model = str(store.models.for_sampler(before if changes else now.sampler, node))
        if changes:
            now.check_reach(before)
            offers.offer(store, node, model)
    return model, changes
