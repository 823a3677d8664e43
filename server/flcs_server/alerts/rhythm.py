"""When a node is usually heard from and usually has light, learned from its own last days."""

import math
from array import array
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median, median_low
from typing import Self

from flcs_server.store import Store
from flcs_shared.terminal.text import DAY_S

HOUR_S = 3600
GRACE_S = 120
MISSED = 3

_DAYS = 7
_MOST_FRAMES = 20_000
_UNKNOWN_GAP_S = 8 * HOUR_S
_NEVER_SLEEPS_S = 300  # A node that is heard more often than this does not power off in between.
_SURE_DAYLIGHT = (9 * HOUR_S, 16 * HOUR_S)


@dataclass(frozen=True)
class Rhythm:
    contacts: Sequence[float]
    """When the node sent frames. A batch or a backlog is one contact."""
    gap: float
    """The usual time between two."""

    @classmethod
    def learn(cls, store: Store, node: int, interval: float) -> Self:
        """`interval` is the time between frames that the node reports, or 0."""
        frames = store.frames.arrivals(node, (_DAYS + 1) * DAY_S, _MOST_FRAMES)
        if len(frames) < 4 * _DAYS:
            frames = store.frames.arrivals(node, math.inf, 4 * _DAYS)
        frames.sort(key=lambda frame: frame[::-1])
        contacts = array("d", [received for _, received in frames[:1]])
        for (taken_before, came_before), (taken, came) in pairwise(frames):
            if came - came_before > max(min(abs(taken - taken_before), interval or math.inf), 1) / 2:
                contacts.append(came)
        gaps = [after - before for before, after in pairwise(contacts)]
        return cls(contacts, max(median(gaps) if len(gaps) > 1 else _UNKNOWN_GAP_S, interval))

    def is_late(self, heard: float, now: float, *, resting: bool, utc_offset: float) -> bool:
        """Whether the node has missed three contacts. A resting one takes no frames, and reports hourly."""
        if now - heard < MISSED * max(self.gap, HOUR_S * resting) + GRACE_S:
            return False
        first = math.ceil((now - heard) / DAY_S)
        earlier = [
            bisect(self.contacts, now - days * DAY_S) - bisect(self.contacts, heard - days * DAY_S)
            for days in range(first, first + _DAYS)
            if self.contacts and self.contacts[0] <= heard - days * DAY_S + self.gap
        ]
        if earlier:
            return median_low(earlier) >= MISSED or now - heard > MISSED * max(self.gap, DAY_S)
        if self.gap < _NEVER_SLEEPS_S and not resting:
            return True
        # On its first day nobody knows when the node sleeps, so only the middle of the day counts.
        by_day = _daylight_until(now + utc_offset * HOUR_S) - _daylight_until(heard + utc_offset * HOUR_S)
        return by_day > MISSED * self.gap or now - heard > DAY_S


def usually_light(store: Store, node: int, moment: float) -> bool:
    """Whether this time of day lay an hour inside the daylight on most of the last three days with frames."""
    from flcs_server.crop import history  # It loads OpenCV, which `listen` otherwise does without.

    lit = partial(history.any_lit, store, node)
    days = [moment - back * DAY_S for back in (1, 2, 3)]
    votes = [
        lit(then - 3 * HOUR_S, then - HOUR_S) and lit(then + HOUR_S, then + 3 * HOUR_S)
        for then in days
        if lit(then - DAY_S / 2, then + DAY_S / 2)
    ]
    return 2 * sum(votes) > len(votes)


def _daylight_until(local: float) -> float:
    days, second = divmod(local, DAY_S)
    start, end = _SURE_DAYLIGHT
    return days * (end - start) + min(max(second, start), end) - start
