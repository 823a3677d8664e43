"""The server's half of a rollout: offer a node a sampler, serve its pieces, and hear how it went."""

import hashlib
import logging
import random
import time

from flcs_server.store import Store
from flcs_server.store.models import model_digest
from flcs_shared.errors import ModelError
from flcs_shared.wire.protocol import MAX_PIECE_BYTES, MAX_PIECES, Ask, Chunk, Message, Offer, Outcome

log = logging.getLogger(__name__)

_FAILURES = {
    Outcome.WRONG_HASH: "it twice arrived with the wrong hash. Run `flcs-server verify`",
    Outcome.UNUSABLE: "its release of flcs cannot use it. Upgrade the node",
    Outcome.TOO_LARGE: "its frames do not fit the node's limits. Raise --max-bytes or the budget",
}


def offer(store: Store, node: str, model: str) -> None:
    """Tell the node to use this model's sampler, in place of any earlier offer."""
    sampler, digest, sampler_data, data = store.db.execute(
        "SELECT sampler, sha256, sampler_data, data FROM models WHERE id = ?", (model,)
    ).fetchone()
    if model_digest(sampler_data, data) != digest:
        raise ModelError(f"Model {model} is damaged in the store. Give its file to `flcs-server add-model`.")
    file = len(sampler_data), hashlib.sha256(sampler_data).digest()
    store.db.execute(
        "INSERT OR REPLACE INTO offers VALUES (?, ?, ?, ?, ?, ?, NULL)",
        (store.nodes.id(node), random.randrange(1, 1 << 32), sampler, model, *file),
    )


def answer(store: Store, node: str, ask: Ask) -> list[Message]:
    """The pieces asked for, and last the offer as it now stands."""
    node_id = store.nodes.id(node)
    row = store.db.execute(
        "SELECT m.rowid, serial, o.sampler, o.sha256, size FROM offers o JOIN models m ON m.id = o.model "
        "WHERE node = ?",
        (node_id,),
    ).fetchone()
    if row is None:
        return [Offer(ask.nonce)]
    standing = Offer(ask.nonce, *row[1:])
    if ask.serial != standing.serial:
        return [standing]
    if ask.outcome is not Outcome.PENDING:
        _settle(store, node, standing.sampler, ask.outcome)
        return [Offer(ask.nonce)]
    held, step = min(ask.held, standing.size), min(max(ask.piece_bytes, 1), MAX_PIECE_BYTES)
    store.db.execute("UPDATE offers SET held = ? WHERE node = ?", (held, node_id))
    with store.db.blobopen("models", "sampler_data", row[0], readonly=True) as file:
        file.seek(held)
        data = file.read(step * min(ask.pieces, MAX_PIECES))
    return [
        *(Chunk(ask.serial, held + at, data[at : at + step]) for at in range(0, len(data), step)),
        standing,
    ]


def _settle(store: Store, node: str, sampler: str, outcome: Outcome) -> None:
    node_id = store.nodes.id(node)
    store.db.execute("DELETE FROM offers WHERE node = ?", (node_id,))
    if outcome is Outcome.IN_USE:
        log.info("%s now uses sampler %s.", node, sampler)
        return
    store.db.execute(
        "UPDATE rollouts SET undone = ?1 WHERE node = ?2 AND sampler = ?3 AND undone IS NULL AND id > "
        "(SELECT coalesce(max(id), 0) FROM rollouts WHERE node = ?2 AND sampler != ?3 AND undone IS NULL)",
        (time.time(), node_id, sampler),
    )
    text = f"It keeps its sampler and has refused {sampler}, since {_FAILURES[outcome]}, and roll out again."
    store.nodes.report(node, "rollout", text)
