"""Audit pictures as training data."""

from collections.abc import Sequence
from contextlib import suppress

from flcs_model.model import Model
from flcs_model.training.footage import HELD_BACK, MAX_BYTES, MAX_FRAMES, Footage
from flcs_server.audits import record
from flcs_server.reconstruct.models import stored_model
from flcs_server.rollout import rollouts
from flcs_server.store import Store
from flcs_shared.errors import InputError
from flcs_shared.terminal.console import progress, say

_LEAST_PICTURES = 4


def model_in_use(store: Store, nodes: Sequence[str] = ()) -> Model | None:
    """The model of these nodes, or of all that are audited, if they have the same."""
    found = set()
    for node in nodes or record.audited_nodes(store):
        with suppress(InputError):
            found.add(rollouts.standing(store, node).model)
    return stored_model(store, found.pop()) if len(found) == 1 else None


def audit_footage(store: Store, nodes: Sequence[str] = ()) -> Footage:
    """The latest pictures of these nodes, or of all, less those that are kept back for `rollout`."""
    record.index_all(store)
    names = list(dict.fromkeys(nodes)) or record.audited_nodes(store)
    footage = Footage([], [])
    for node in names:
        pictures = [audit for audit in record.split(record.listed(store, node))[0] if audit.width]
        if len(pictures) < _LEAST_PICTURES:
            few = f"{node} has {len(pictures)} audit pictures beside those kept back for `rollout`"
            if nodes:
                raise InputError(f"{few}, and training needs {_LEAST_PICTURES}. {record.HOW_TO_GET_MORE}")
            say(f"{few}, so it is left out.")
            continue
        largest = 3 * max(audit.width * audit.height for audit in pictures)
        pictures = pictures[-min(MAX_FRAMES, max(MAX_BYTES // len(names) // largest, _LEAST_PICTURES)) :]
        pixels = {a.id: record.read(store, a.id).picture() for a in progress(pictures, f"Reading {node}")}
        held = min(HELD_BACK, -(-len(pictures) // 5))
        for part, clips in ((pictures[:-held], footage.training), (pictures[-held:], footage.validation)):
            clips += [[pixels[audit.id] for audit in clip] for clip in record.clips(part)]
    if not footage.training:
        raise InputError(
            f"There are too few audit pictures in {store.data} to train on. {record.HOW_TO_GET_MORE}"
        )
    return footage
