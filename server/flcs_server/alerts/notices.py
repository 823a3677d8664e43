"""What a channel has still to tell. A notice stays in the store until it is told, so a restart loses none."""

import json
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from flcs_server.alerts import record
from flcs_server.span import DAY_S, iso
from flcs_server.store import Store

log = logging.getLogger(__name__)

_LIFE_S = 3 * DAY_S


class Notice(NamedTuple):
    node: str
    key: str
    """The same if the notice is told twice."""
    body: bytes


def waiting(store: Store, channel: str) -> Iterator[Notice]:
    """In order. Asking for the next marks the last as told."""
    query = "SELECT id, alert, state, made FROM notices WHERE channel = ? ORDER BY id LIMIT 1"
    while rows := store.db.execute(query, (channel,)).fetchall():
        ((number, alert, state, made),) = rows
        if time.time() - made < _LIFE_S:
            yield _notice(record.get(store, alert), state)
        else:
            log.warning("Gave up telling of alert %d by %s, after three days.", alert, channel)
        store.db.execute("DELETE FROM notices WHERE id = ?", (number,))


def _notice(alert: record.Alert, state: str) -> Notice:
    raised = state == "raised"
    body = {
        "id": alert.id,
        "node": alert.node,
        "kind": alert.kind,
        "state": state,
        "started": iso(alert.started),
        "ended": None if raised else iso(alert.ended or alert.started),
        "message": alert.message if raised else alert.ending,
    }
    return Notice(alert.node, f"flcs-{alert.id}-{int(alert.started)}-{state}", json.dumps(body).encode())
