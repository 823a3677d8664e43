"""Finds when frames were truly taken, if their node's clock may have been wrong.

Such frames wait as UNTIMED until the node's backlog is in, because all that is made of a frame is filed under
its time. The node's clock is measured as it arrives in a Hello or a health packet. A frame of the same boot
is then timed by its uptime. Others take the offset of a neighbour from which the clock ran on unbroken.
The rest cannot be known. They stay flagged, and are spread in order between their neighbours.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise, takewhile

from flcs_server.store import State, Store, StoredFrame, streams
from flcs_shared.errors import PacketError
from flcs_shared.terminal.text import DAY_S
from flcs_shared.wire.packet import CLOCK_DOUBT_S, CLOCK_ERROR_S, Flag, Uptime, wire_time

_FRESH_S = 120  # A reading that came longer than this before a frame may be of another boot.
_HEALTH_WAIT_S = 5
_QUIET_S = 60
_LONGEST_WAIT_S = 3600  # On a link that is slower than its camera, a backlog never ends.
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
    def known(self) -> float:
        """The true time, or else the clock's."""
        return self.wall if self.time is None else self.time

    @property
    def offset(self) -> float:
        return self.known - self.wall


class Clocks:
    """Holds each node's latest reading. After a start at `now`, frames wait as if they had just come."""

    def __init__(self, store: Store, now: float) -> None:
        self._store, self._started = store, now
        self._readings: dict[int, Stamp] = {}

    def read(self, node_id: int, wall: int, uptime: Uptime | None, now: float) -> None:
        """A node gives its uptime only when that is needed, so a reading without one does not replace it."""
        last = self._readings.get(node_id)
        if uptime or not (last and last.uptime):
            self._readings[node_id] = Stamp(wall, uptime, now)

    def due(self, now: float) -> Iterator[tuple[int, bool]]:
        """Each node of which no more can be learned by waiting, and whether its reading is fresh."""
        for node_id, first, last, in_doubt in self._store.frames.untimed_nodes():
            waited, quiet = (abs(now - max(came, self._started)) for came in (first, last))
            reading = self._readings.get(node_id)
            fresh = reading is not None and reading.known > now - waited - _FRESH_S
            complete = not streams.expects_more(self._store, node_id)
            measured = fresh or not in_doubt or waited >= _HEALTH_WAIT_S
            if (complete and measured) or quiet >= _QUIET_S or waited >= _LONGEST_WAIT_S:
                yield node_id, fresh

    def settle(self, node_id: int, fresh: bool) -> None:
        """Give the node's untimed frames their times, and so pass them on to reconstruction."""
        interval = self._store.nodes[node_id].health.interval_s
        for frames in self._store.frames.around_untimed(node_id):
            line = [self._stamp(frame) for frame in frames]
            untimed = [pair for pair in zip(frames, line, strict=True) if pair[1].time is None]
            arrival = max(frame.received for frame, _ in untimed)
            _Timing(self._readings.get(node_id), fresh, arrival, interval).find(line)
            for frame, stamp in untimed:
                self._store.frames.mark_timed(frame, wire_time(stamp.known), doubtful=stamp.doubtful)

    def _stamp(self, frame: StoredFrame) -> Stamp:
        uptime = None
        with suppress(PacketError):  # Reconstruction reports a damaged packet.
            uptime = Uptime.from_extensions(self._store.frames.packet(frame).extensions)
        time = None if frame.state == State.UNTIMED else frame.time
        return Stamp(frame.captured, uptime, time, Flag.DOUBTFUL_CLOCK in Flag(frame.flags))


@dataclass(frozen=True)
class _Timing:
    """What is known of a run of frames, the last of which came at `arrival`. `interval` is 0 if unknown."""

    reading: Stamp | None
    fresh: bool
    arrival: float
    interval: float

    def find(self, line: list[Stamp]) -> None:
        """Give a time to each of a stream's frames that lacks one."""
        now = self.reading
        for stamp in (stamp for stamp in line if stamp.time is None):
            if now and now.uptime and stamp.uptime and stamp.uptime.boot == now.uptime.boot:
                self._correct(stamp, now.known - (now.uptime.seconds - stamp.uptime.seconds) - stamp.wall)
            elif not (self.fresh or stamp.doubtful):
                stamp.time = stamp.wall
        for rule in (self._by_offset, self._spread):
            runs = [list(run) for _, run in groupby(line, lambda stamp: stamp.time is None)]
            for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
                if run[0].time is None:
                    rule(before[-1] if before else None, run, after[0] if after else None)

    def _by_offset(self, before: Stamp | None, stamps: list[Stamp], after: Stamp | None) -> None:
        earliest = before.known if before else 0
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
        end = after.known if after else self.arrival
        steps = [max(b.wall - a.wall, 1) * self._steady(a, b) for a, b in pairwise(line)]
        breaks = steps.count(0)
        start = end - sum(steps) - breaks * (self.interval or _USUAL_INTERVAL_S)
        start = before.known if before else start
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
