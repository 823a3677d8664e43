"""The alerts in the store, and the notices that each channel has still to tell.

An alert is raised once and ends once, and both leave a notice for every channel. A notice stays in the store
until it is told, so a restart loses none. An alert that old frames raised is history, and leaves no notice.

An alert stands while it is open and, once dismissed, for as long as its cause goes on. To dismiss a move or a
fall is to accept the new view, so those stand no longer.
"""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from flcs_server.store import Store
from flcs_server.times import iso
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.text import DAY_S

log = logging.getLogger(__name__)

CHANNELS = ("mqtt", "webhook")

_LIFE_S = 3 * DAY_S
_DISMISSED = "Dismissed."


class Kind(StrEnum):
    LATE = "late"
    MOVED = "moved"
    COVERED = "covered"
    FALL = "fall"
    REFUSED = "refused"
    UNDECODABLE = "undecodable"
    BATTERY = "battery"


TITLES = {
    Kind.LATE: "Late",
    Kind.MOVED: "Camera moved",
    Kind.COVERED: "Camera covered",
    Kind.FALL: "Cover fell",
    Kind.REFUSED: "Frames refused",
    Kind.UNDECODABLE: "Frames undecodable",
    Kind.BATTERY: "Battery low",
}

_LINGERS = f"ending = '{_DISMISSED}' AND kind NOT IN ('{Kind.MOVED}', '{Kind.FALL}')"
_STANDS = f"(ended IS NULL OR {_LINGERS})"


@dataclass(frozen=True)
class Alert:
    id: int
    node: str
    kind: Kind
    started: float
    message: str
    ended: float | None
    ending: str | None
    """How it ended, in words."""


def _select(store: Store, clause: str, *values: Any) -> list[Alert]:
    """The alerts that an SQL clause picks from `alerts a`."""
    rows = store.db.execute(
        "SELECT a.id, n.name, kind, started, message, ended, ending FROM alerts a "
        f"CROSS JOIN nodes n ON n.id = a.node WHERE {clause}",
        values,
    )
    return [Alert(number, node, Kind(kind), *rest) for number, node, kind, *rest in rows]


def open_now(store: Store, node: str | None = None) -> list[Alert]:
    if node is None:
        return _select(store, "ended IS NULL ORDER BY a.node, kind")
    return _select(store, "ended IS NULL AND a.node = ?", store.nodes.id(node))


def standing(store: Store, node_id: int, *, history: bool = True) -> list[Alert]:
    """`history` says whether to include those that old frames raised."""
    return _select(store, f"a.node = ? AND {_STANDS} AND history <= ? ORDER BY kind", node_id, history)


def recent(store: Store, node: str | None = None, limit: int = 100) -> list[Alert]:
    """Open or not, newest first."""
    if node is None:
        return _select(store, "1 ORDER BY a.id DESC LIMIT ?", limit)
    return _select(store, "a.node = ? ORDER BY a.id DESC LIMIT ?", store.nodes.id(node), limit)


def get(store: Store, alert: int) -> Alert | None:
    return next(iter(_select(store, "a.id = ?", alert)), None)


def begin(
    store: Store, node: str, kind: Kind, started: float, message: str, *, history: bool = False
) -> None:
    """Does nothing if this very alert has been raised before, even if it was dismissed since.

    One of the kind that stands is left, except that a new fall takes the place of the last.
    """
    key = store.nodes.id(node), kind
    with transaction(store.db):
        same = f"SELECT 1 FROM alerts WHERE node = ? AND kind = ? AND (started = ? OR {_LINGERS})"
        if store.db.execute(same, (*key, started)).fetchone():
            return
        if kind is Kind.FALL:
            store.db.execute(
                "UPDATE alerts SET ended = ?, ending = 'Another fall followed.' "
                "WHERE node = ? AND kind = ? AND ended IS NULL",
                (started, *key),
            )
        for (alert,) in store.db.execute(
            "INSERT OR IGNORE INTO alerts (node, kind, started, message, history) VALUES (?, ?, ?, ?, ?) "
            "RETURNING id",
            (*key, started, message, history),
        ).fetchall():
            log.warning("Alert for %s%s: %s", node, ", from old frames" * history, message)
            _notify(store, alert, "raised")


def make_live(store: Store, node: str) -> None:
    """Tell of what old frames raised and new ones have not ended, as after a long outage."""
    with transaction(store.db):
        for alert, ended in store.db.execute(
            f"UPDATE alerts SET history = 0 WHERE node = ? AND {_STANDS} AND history RETURNING id, ended",
            (store.nodes.id(node),),
        ).fetchall():
            if ended is None:
                _notify(store, alert, "raised")


def end(store: Store, node: str, kind: Kind, ended: float, ending: str, state: str = "recovered") -> None:
    """Does nothing unless an alert of the kind stands. The end of a dismissed one is not told again."""
    key = store.nodes.id(node), kind
    with transaction(store.db):
        store.db.execute(
            f"UPDATE alerts SET ending = ending || ' ' || ? WHERE node = ? AND kind = ? AND {_LINGERS}",
            (ending, *key),
        )
        for (alert,) in store.db.execute(
            "UPDATE alerts SET ended = ?, ending = ? "
            "WHERE node = ? AND kind = ? AND ended IS NULL RETURNING id",
            (ended, ending, *key),
        ).fetchall():
            log.info("Alert over for %s: %s", node, ending)
            _notify(store, alert, state)


def dismiss(store: Store, alert: Alert) -> None:
    if alert.ended is None:
        end(store, alert.node, alert.kind, time.time(), _DISMISSED, "dismissed")


def reopen(store: Store, alert: Alert) -> bool:
    """Undo a dismissal. False if the alert has ended otherwise, or another of its kind is open."""
    undo = "UPDATE OR IGNORE alerts SET ended = NULL, ending = NULL WHERE id = ? AND ending = ?"
    with transaction(store.db):
        if reopened := store.db.execute(undo, (alert.id, _DISMISSED)).rowcount > 0:
            _notify(store, alert.id, "raised")
    return reopened


def _notify(store: Store, alert: int, state: str) -> None:
    store.db.executemany(
        "INSERT INTO notices (channel, alert, state, made) "
        "SELECT ?, id, ?, ? FROM alerts WHERE id = ? AND NOT history",
        [(channel, state, time.time(), alert) for channel in CHANNELS],
    )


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
            yield _notice(_select(store, "a.id = ?", alert)[0], state)
        else:
            log.warning("Gave up telling of alert %d by %s, after three days.", alert, channel)
        store.db.execute("DELETE FROM notices WHERE id = ?", (number,))


def _notice(alert: Alert, state: str) -> Notice:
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
