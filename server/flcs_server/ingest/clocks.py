"""Finds when frames were truly taken, if their node's clock may have been wrong.

Such frames wait as UNTIMED until the node's backlog is in, because all that is made of a frame is filed under
its time. The node's clock is measured as it arrives in a Hello or a health packet. A frame of the same boot
is then timed by its uptime. Others take the offset of a neighbour from which the clock ran on unbroken.
The rest cannot be known. They stay flagged, and are spread in order between their neighbours.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise, takewhile

from flcs_server.store import Store, StoredFrame, streams
from flcs_shared.errors import PacketError
from flcs_shared.terminal.text import DAY_S
from flcs_shared.wire.packet import CLOCK_DOUBT_S, CLOCK_ERROR_S, Flag, Uptime, wire_time

_FRESH_S = 120  # A reading that came longer than this before a frame may be of another boot.
_HEALTH_WAIT_S = 5
_BACKLOG_WAIT_S = 60
_REBOOT_S = 120
_LONGEST_PAUSE_S = 365 * DAY_S
_USUAL_INTERVAL_S = 900


@dataclass
class Stamp:
    """What a node's clock said at some moment, and the true `time` of that moment once it is found."""

    wall: int
    uptime: Uptime | None = None
    time: float | None = None
    doubtful: bool = False

    @property
    def offset(self) -> float:
        return (self.wall if self.time is None else self.time) - self.wall


class Clocks:
    """Each node's latest reading, and when the first and the last of its untimed frames came."""

    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        self._readings: dict[int, Stamp] = {}
        self._waiting = dict.fromkeys(store.frames.untimed_nodes(), (now, now))

    def read(self, node_id: int, wall: int, uptime: Uptime | None, now: float) -> None:
        """A node gives its uptime only when that is needed, so a reading without one does not replace it."""
        last = self._readings.get(node_id)
        if uptime or not (last and last.uptime):
            self._readings[node_id] = Stamp(wall, uptime, now)

    def wait(self, node_id: int, now: float) -> None:
        """Call when a frame has been stored as untimed."""
        self._waiting[node_id] = self._waiting.get(node_id, (now, now))[0], now

    def due(self, now: float) -> list[int]:
        """The nodes of which no more can be learned by waiting."""
        return [
            node_id
            for node_id, (first, last) in self._waiting.items()
            if abs(now - last) >= _BACKLOG_WAIT_S
            or (
                not streams.expects_more(self._store, node_id)
                and (
                    now - first >= _HEALTH_WAIT_S
                    or self._is_fresh(node_id)
                    or not self._store.frames.any_untimed_in_doubt(node_id)
                )
            )
        ]

    def settle(self, node_id: int) -> None:
        """Give the node's untimed frames their times, and so pass them on to reconstruction."""
        frames, reading = self._store.frames, self._readings.get(node_id)
        for run in frames.untimed_runs(node_id):
            stamps = [self._stamp(frame) for frame in run]
            before, after = (
                replace(self._stamp(near), time=near.time) if near else None for near in frames.around(run)
            )
            interval = self._store.nodes[node_id].health.interval_s
            arrival = max(frame.received for frame in run)
            _Timing(reading, self._is_fresh(node_id), arrival, interval).find([before, *stamps, after])
            for frame, stamp in zip(run, stamps, strict=True):
                frames.mark_timed(frame, wire_time(stamp.wall + stamp.offset), doubtful=stamp.doubtful)

    def forget(self, node_ids: list[int]) -> None:
        """Call once what `settle` did for them is committed."""
        for node_id in node_ids:
            del self._waiting[node_id]

    def _is_fresh(self, node_id: int) -> bool:
        reading = self._readings.get(node_id)
        return bool(reading and reading.wall + reading.offset > self._waiting[node_id][0] - _FRESH_S)

    def _stamp(self, frame: StoredFrame) -> Stamp:
        uptime = None
        with suppress(PacketError):  # Reconstruction reports a damaged packet.
            uptime = Uptime.from_extensions(self._store.frames.packet(frame).extensions)
        return Stamp(frame.captured, uptime, doubtful=Flag.DOUBTFUL_CLOCK in Flag(frame.flags))


@dataclass(frozen=True)
class _Timing:
    """What is known of a run of frames, the last of which came at `arrival`. `interval` is 0 if unknown."""

    reading: Stamp | None
    fresh: bool
    arrival: float
    interval: float

    def find(self, line: list[Stamp | None]) -> None:
        """`line` is the run between its stored neighbours, either of which may be None."""
        now = self.reading
        for stamp in filter(None, line[1:-1]):
            if now and now.uptime and stamp.uptime and stamp.uptime.boot == now.uptime.boot:
                taken = now.wall + now.offset - (now.uptime.seconds - stamp.uptime.seconds)
                self._correct(stamp, taken - stamp.wall)
            elif not (self.fresh or stamp.doubtful):
                stamp.time = stamp.wall
        for rule in (self._by_offset, self._spread):
            untimed = [(at, stamp) for at, stamp in enumerate(line) if stamp and stamp.time is None]
            for _, group in groupby(enumerate(untimed), lambda item: item[1][0] - item[0]):
                places, stamps = zip(*(item for _, item in group), strict=True)
                rule(line[places[0] - 1], list(stamps), line[places[-1] + 1])

    def _by_offset(self, before: Stamp | None, stamps: list[Stamp], after: Stamp | None) -> None:
        earliest = before.wall + before.offset if before else 0
        before = None if before and before.doubtful else before
        after = self._measured(stamps[-1]) if after is None else None if after.doubtful else after
        unbroken = before and after and all(_runs_on(*pair) for pair in pairwise([before, *stamps, after]))
        offsets: list[tuple[Stamp, float]] = []
        if before and after and unbroken:
            # If the offsets differ, the clock was set or stood still at a moment that nothing shows.
            if abs(before.offset - after.offset) <= CLOCK_ERROR_S:
                offsets = [(stamp, after.offset) for stamp in stamps]
        elif after:
            back = reversed(list(pairwise([*stamps, after])))
            offsets = [(a, after.offset) for a, _ in takewhile(lambda pair: self._steady(*pair), back)]
            if before:
                onward = takewhile(lambda pair: self._steady(*pair), pairwise([before, *stamps]))
                offsets += [(b, before.offset) for _, b in onward]
        for stamp, offset in offsets:
            # A clock that is right now does not explain why the node doubted it then.
            if stamp.wall + offset >= earliest and not (stamp.doubtful and abs(offset) < CLOCK_DOUBT_S / 2):
                self._correct(stamp, offset)

    def _measured(self, last: Stamp) -> Stamp | None:
        """The reading. An old one serves only if it shows that the last frame has just been taken."""
        now = self.reading
        if now is None or self.fresh:
            return now
        taken = last.wall + now.offset
        return Stamp(last.wall, time=taken) if abs(self.arrival - taken) < CLOCK_ERROR_S else None

    def _correct(self, stamp: Stamp, offset: float) -> None:
        if stamp.wall + offset <= self.arrival + CLOCK_ERROR_S:
            stamp.time, stamp.doubtful = stamp.wall + offset * (abs(offset) > CLOCK_ERROR_S), False

    def _steady(self, a: Stamp, b: Stamp) -> bool:
        """Whether the clock ran on between the two, with no sign that it stood still in a power-off."""
        if b.uptime:
            same_boot = a.uptime and a.uptime.boot == b.uptime.boot
            return _runs_on(a, b) and bool(same_boot or b.wall - b.uptime.seconds - a.wall > _REBOOT_S)
        is_frame = b.time is None
        return _runs_on(a, b) and not (is_frame and b.wall - a.wall < self.interval / 2)

    def _spread(self, before: Stamp | None, stamps: list[Stamp], after: Stamp | None) -> None:
        """Keep the clock's own spacing where it ran on, and share the rest of the time among its breaks."""
        line = [stamp for stamp in (before, *stamps, after) if stamp]
        end = after.wall + after.offset if after else self.arrival
        steps = [max(b.wall - a.wall, 1) * self._steady(a, b) for a, b in pairwise(line)]
        breaks = steps.count(0)
        start = end - sum(steps) - breaks * (self.interval or _USUAL_INTERVAL_S)
        start = before.wall + before.offset if before else start
        slack = end - start - sum(steps)
        if breaks and slack > 0:
            spans = [step or slack / breaks for step in steps]
        else:
            spans = [step * (end - start) / (sum(steps) or 1) for step in steps]
        times = list(accumulate((max(span, 1) for span in spans), initial=start))
        for stamp, time in zip(stamps, times[bool(before) :], strict=False):
            stamp.time, stamp.doubtful = round(time), True


def _runs_on(a: Stamp, b: Stamp) -> bool:
    return 0 <= b.wall - a.wall < _LONGEST_PAUSE_S
