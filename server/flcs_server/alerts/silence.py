"""The alerts that no frame announces: a node that is late, and one that skips its frames as dark by day."""

import time
from collections.abc import Callable

from flcs_server.alerts import record
from flcs_server.alerts.record import Kind
from flcs_server.alerts.rhythm import GRACE_S, HOUR_S, MISSED, Rhythm, usually_light
from flcs_server.crop import sites
from flcs_server.store import Store
from flcs_shared.terminal.text import DAY_S, duration
from flcs_shared.wire.health import Activity, Health

DARK_BY_DAY = (
    "The picture is dark at a time when it is usually light. The lens may be covered, or a lamp out."
)

_FAULTS = {
    Activity.CAMERA_FAILED: "Its camera fails",
    Activity.CANNOT_STORE: "It cannot store its frames",
}


class Silence:
    def __init__(self, store: Store, listening_since: Callable[[], float | None] = lambda: 0) -> None:
        self._store = store
        self._listening_since = listening_since
        self._rhythms: dict[int, tuple[float, Rhythm]] = {}

    def step(self) -> None:
        if (since := self._listening_since()) is not None:
            self.check(time.time(), since)

    def close(self) -> None:
        pass

    def check(self, now: float, listening_since: float) -> None:
        """A node is not blamed for the time before `listening_since`, when the server could not hear it."""
        late = {alert.node: alert for alert in record.open_now(self._store) if alert.kind is Kind.LATE}
        for row in self._store.nodes.all():
            node, name, stored, reported = row.id, row.name, row.last_stored, row.health_time or 0
            if row.last_seen is None or (name not in late and stored and now - stored < GRACE_S):
                continue
            health = row.health
            # Health is rationed on a thin link, so a frame can be newer than the last word on the camera.
            activity = health.activity if reported >= (stored or 0) - GRACE_S else Activity.STORED
            # A node whose camera has failed still talks, so it is judged by its frames.
            heard = (stored or 0) if activity in _FAULTS else row.last_seen
            if name in late:
                if heard > late[name].started:
                    record.end(self._store, name, Kind.LATE, heard, "The node is sending again.")
            elif stored is not None and now - stored > MISSED * health.interval_s:
                resting = activity not in (Activity.STORED, *_FAULTS)
                rhythm, offset = self._rhythm(node, stored, health), sites.get(self._store, name).utc_offset
                if rhythm.is_late(max(heard, listening_since), now, resting=resting, utc_offset=offset):
                    record.begin(self._store, name, Kind.LATE, heard, _late(activity, now - heard))
                elif activity is Activity.DARK and self._dark_by_day(node, stored, reported, health):
                    record.begin(self._store, name, Kind.COVERED, stored, DARK_BY_DAY)

    def _rhythm(self, node: int, stored: float, health: Health) -> Rhythm:
        if node not in self._rhythms or self._rhythms[node][0] != stored:
            self._rhythms[node] = stored, Rhythm.learn(self._store, node, health.interval_s)
        return self._rhythms[node][1]

    def _dark_by_day(self, node: int, stored: float, reported: float, health: Health) -> bool:
        if reported - stored < max(MISSED * health.interval_s, HOUR_S):
            return False
        return reported - stored > DAY_S or usually_light(self._store, node, reported)


def _late(activity: Activity, seconds: float) -> str:
    if activity in _FAULTS:
        return f"{_FAULTS[activity]}: no frame for {duration(seconds)}. Run `flcs-edge doctor` on it."
    return f"Nothing has come from the node for {duration(seconds)}. Check its power and its link."
