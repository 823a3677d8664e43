"""Decides when the server should hear how the node is doing, and gathers the figures."""

import time
from collections.abc import Callable

from flcs_edge import vitals
from flcs_edge.budget import DAY_S, Budget
from flcs_edge.clock import Clock
from flcs_edge.outbox import Outbox
from flcs_shared.health import Activity, Health
from flcs_shared.packet import Flag, Kind, Packet, wire_time

_BUSY_PERIOD_S, _RESTING_PERIOD_S = 60, 3600
_TYPICAL_BYTES = 45
_BUDGET_SHARE = 0.02


class Reporter:
    """Health goes with frames at most once a minute, hourly without them, and at once when things change."""

    def __init__(
        self, outbox: Outbox, clock: Clock, *, interval: float, budget: Budget | None = None
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._interval = interval
        self._budget = budget
        self._last = outbox.note("reported")
        self.activity = Activity.STORED

    def due(self) -> bool:
        if self._last is None:
            return True
        elapsed = abs(time.time() - self._last["time"])
        if self._budget and elapsed < DAY_S * _TYPICAL_BYTES / (_BUDGET_SHARE * self._budget.limit):
            return False
        if self.activity != self._last["activity"]:
            return True
        if self._last["backlog"] and not self._outbox.totals().frames:
            return True
        return bool(elapsed >= (_BUSY_PERIOD_S if self.activity is Activity.STORED else _RESTING_PERIOD_S))

    def report(self, send: Callable[[bytes], object]) -> None:
        now, totals = time.time(), self._outbox.totals()
        percent, millivolts = vitals.battery()
        health = Health(
            self.activity,
            totals.frames,
            totals.bytes,
            round(self._interval),
            vitals.temperature_c(),
            percent,
            millivolts,
            self._outbox.note("dropped", 0),
            self._outbox.note("recoveries", 0),
            self._budget.left() if self._budget else None,
        )
        flags = Flag.DOUBTFUL_CLOCK if self._clock.doubts(now) else Flag.NONE
        send(Packet(Kind.HEALTH, 0, 0, wire_time(now), health.to_bytes(), flags).to_bytes())
        self._last = {"time": now, "activity": health.activity, "backlog": totals.frames}
        self._outbox.save_notes({"reported": self._last})
