"""The server's half of a rollout: offer a node a sampler, serve its pieces, and hear how it went."""

import hashlib
import logging
import random
from typing import NamedTuple

from flcs_server.store import Store
from flcs_shared.errors import ModelError
from flcs_shared.wire.protocol import MAX_PIECE_BYTES, MAX_PIECES, Ask, Chunk, Message, Offer, Outcome

log = logging.getLogger(__name__)

_FAILURES = {
    Outcome.WRONG_HASH: "it twice arrived with the wrong hash. Run `flcs-server verify`",
    Outcome.UNUSABLE: "its release of flcs cannot use it. Upgrade the node",
    Outcome.TOO_LARGE: "its frames do not fit the node's limits. Raise its `max_bytes` or its budget",
}


class StoredOffer(NamedTuple):
    """A row of `offers`. `held` is how many bytes the node has, or None until it has heard of the offer."""

    serial: int
    sampler: str
    sha256: bytes
    size: int
    model: str
    held: int | None


_FIELDS = ", ".join(StoredOffer._fields)


def standing(store: Store, node_id: int) -> StoredOffer | None:
    row = store.db.execute(f"SELECT {_FIELDS} FROM offers WHERE node = ?", (node_id,)).fetchone()
    return StoredOffer(*row) if row else None


def offer(store: Store, node: str, model: str) -> None:
    """Tell the node to use this model's sampler, in place of any earlier offer."""
    if not store.models.intact(model):
        raise ModelError(f"Model {model} is damaged in the store. Give its file to `flcs-server add-model`.")
    sampler, data = store.models.samplers()[model], store.models.sampler_file(model)
    file = len(data), hashlib.sha256(data).digest()
    store.db.execute(
        "INSERT OR REPLACE INTO offers VALUES (?, ?, ?, ?, ?, ?, NULL)",
        (store.nodes.id(node), random.randrange(1, 1 << 32), sampler, model, *file),
    )


def answer(store: Store, node: str, ask: Ask) -> list[Message]:
    """The pieces asked for, and last the offer as it now stands."""
    node_id = store.nodes.id(node)
    if (stored := standing(store, node_id)) is None:
        return [Offer(ask.nonce)]
    offered = Offer(ask.nonce, stored.serial, stored.sampler, stored.sha256, stored.size)
    if ask.serial != stored.serial:
        return [offered]
    if ask.outcome is not Outcome.PENDING:
        _settle(store, node, stored.sampler, ask.outcome)
        return [Offer(ask.nonce)]
    held, step = min(ask.held, stored.size), min(max(ask.piece_bytes, 1), MAX_PIECE_BYTES)
    store.db.execute("UPDATE offers SET held = ? WHERE node = ?", (held, node_id))
    data = store.models.sampler_file(stored.model, held, step * min(ask.pieces, MAX_PIECES))
    return [
        *(Chunk(ask.serial, held + at, data[at : at + step]) for at in range(0, len(data), step)),
        offered,
    ]


def _settle(store: Store, node: str, sampler: str, outcome: Outcome) -> None:
    node_id = store.nodes.id(node)
    store.db.execute("DELETE FROM offers WHERE node = ?", (node_id,))
    if outcome is Outcome.IN_USE:
        log.info("%s now uses sampler %s.", node, sampler)
        return
    store.models.withdraw(node_id, sampler)
    text = f"It keeps its sampler and has refused {sampler}, since {_FAILURES[outcome]}, and roll out again."
    store.nodes.report(node, "rollout", text)
