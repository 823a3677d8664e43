"""The node's half of the protocol: bring the server up to date with the outbox, one burst at a time."""

import logging
import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from flcs_edge.errors import NoAnswerError, NodeRejectedError, OverBudgetError, UndeliveredError
from flcs_edge.outbox import state
from flcs_edge.outbox.budget import Budget
from flcs_edge.outbox.clock import Clock
from flcs_edge.outbox.queue import Backlog, Outbox
from flcs_edge.uplink.burst import MAX_MESSAGES, BurstSizer
from flcs_edge.uplink.transport import MqttTransport, Transport
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import Broker
from flcs_shared.storage.sqlite import StorageError
from flcs_shared.wire.fragments import Fragment, is_fragment
from flcs_shared.wire.packet import wire_time
from flcs_shared.wire.protocol import PING, Ack, Hello, Pong, Reason, Refusal, Run

log = logging.getLogger(__name__)

HELLO_BYTES = 32
"""Enough for a Hello with no fields, of a stream that is under two million frames long."""

_POLLS = 4
_LARGE_MESSAGE = 1024
_MIN_PATIENCE_S = 1.0
_MAX_PATIENCE_S = 30


@dataclass(frozen=True)
class _Burst:
    stream: int
    start: tuple[int, int]
    """A sequence and a fragment index: the first that is sent."""
    stop: tuple[int, int]
    """The first that is not."""
    sizes: list[int]
    sent_at: float


class TwoWaySender:
    """A `Sender` that sends each packet until it is acknowledged, and again if the server then loses it."""

    two_way = True

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        node: str,
        budget: Budget | None,
        max_packet: int | None = None,
        *,
        audits: bool = False,
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._node = node
        self._hardware = bytes.fromhex(outbox.hardware)
        self._budget = budget
        self._audits = audits
        self._sizer = BurstSizer(outbox, max_packet)
        self._patience = _MIN_PATIENCE_S
        self._burst = self._unanswered_burst()
        self._known: Ack | None = None
        self._wanted: Run | None = None
        self._latest: Run | None = None
        self._name_is_ours = True
        self.acknowledged = False
        self.news = False
        """The server's last answer said that it has a sampler on offer."""
        self.advances = 0

    def start(self, transport: Transport) -> None:
        """Begin afresh, on a new connection or after a failure."""
        self.forget()
        pong = _greet(transport, self._node, 8 * _MIN_PATIENCE_S)
        self._clock.sync(pong.time)
        self._wanted, self._latest = None, pong.latest
        self._name_is_ours = pong.hardware in (None, self._hardware)
        if self._budget:
            self._budget.settle()
        if pong.reason:
            raise _refusal(pong.reason, self._node)

    def forget(self) -> None:
        """Ask where the server is before sending more."""
        self._known = None

    def stop(self) -> None:
        """Leave a burst that got no answer for the next run to judge.

        Otherwise a node that powers off sooner than a message can cross would never learn to cut it.
        """
        burst = self._burst
        if burst and burst.sizes[0] > _LARGE_MESSAGE:
            self._outbox.save(state.UNANSWERED.set((burst.stream, *burst.start, burst.sizes[0])))

    def _unanswered_burst(self) -> _Burst | None:
        if not (saved := self._outbox.note(state.UNANSWERED)):
            return None
        with suppress(StorageError):
            self._outbox.save(state.UNANSWERED.set(None))
        stream, sequence, index, size = saved
        self._sizer.last_chance()
        return _Burst(stream, (sequence, index), (sequence, index + 1), [size], time.monotonic())

    def backlog(self) -> Backlog | None:
        """New frames go first. What the server has lost follows, as the budget has bytes to spare."""
        if unsent := self._outbox.backlog(max_bytes=self._sizer.window_bytes, max_packets=MAX_MESSAGES):
            return unsent
        lost = self._lost()
        if lost and self._budget and self.cost(lost) + HELLO_BYTES > self._budget.spare():
            return None
        return lost

    def _lost(self) -> Backlog | None:
        """What the server wants again. If only its Pong disagrees, a bare Hello makes it say what."""
        if self._wanted:
            return self._outbox.kept(
                self._wanted, max_bytes=self._sizer.window_bytes, max_packets=MAX_MESSAGES
            )
        if self._latest and (newest := self._outbox.last_kept(self._node)) and newest[0] != self._latest:
            (stream, _, end), chain = newest
            return Backlog(stream, end, end, chain, [])
        return None

    def cost(self, backlog: Backlog) -> int:
        """The bytes that it takes to deliver the next packet."""
        return HELLO_BYTES + (sum(map(len, self._rest_of(backlog, 0)[1])) if backlog.packets else 0)

    def check_budget(self, backlog: Backlog) -> None:
        """Raise if the budget surely cannot pay for the next packet, to save a wasted connection."""
        if not self._budget or not self._clock.synced:
            return
        cost = self.cost(backlog)
        if cost > self._budget.limit:
            raise OverBudgetError(
                f"The next frame needs {cost:,} bytes, more than the whole daily budget. It was stored "
                "under a larger one. Raise --daily-budget until it has gone."
            )
        if cost > self._budget.left():
            raise self._over_budget()

    def advance(self, transport: Transport, backlog: Backlog) -> None:
        """One exchange: find out where the server is in this stream, or send a burst from there."""
        known = self._known
        if not known or not backlog.packets or (known.stream, known.next) != (backlog.stream, backlog.oldest):
            self._learn(transport, backlog, self._await(transport, backlog, None))
        else:
            stop = self._send_burst(transport, backlog)
            poll_now = stop[1] > 0 or self._sizer.stalls > 0
            self._learn(transport, backlog, self._await(transport, backlog, None if poll_now else stop[0]))

    def send_aside(self, transport: Transport, packet: bytes) -> bool:
        """Send a packet that is not acknowledged. Returns False if the budget has no room for it."""
        if not self._name_is_ours:
            raise _refusal(Reason.OTHER_HARDWARE, self._node)
        try:
            self._send(transport, self._sizer.split(packet))
        except OverBudgetError:
            return False
        return True

    def _rest_of(self, backlog: Backlog, place: int) -> tuple[int, list[bytes]]:
        """The messages of a packet that the server lacks, and the index of the first."""
        packet = backlog.packets[place]
        messages = self._sizer.split(packet.data)
        known = self._known
        if known and known.partial and known.next == packet.sequence and is_fragment(messages[0]):
            tag, index = known.partial
            if tag == Fragment.from_bytes(messages[0]).tag and index < len(messages):
                return index, messages[index:]
        return 0, messages

    def _send_burst(self, transport: Transport, backlog: Backlog) -> tuple[int, int]:
        affordable = float("inf")
        if self._budget:
            affordable = self._budget.left() if backlog.asked is None else self._budget.spare()
        burst: list[bytes] = []
        size = 0
        start = stop = backlog.oldest, 0
        for place, packet in enumerate(backlog.packets):
            index, messages = self._rest_of(backlog, place)
            if not place:
                start = packet.sequence, index
            if size + sum(map(len, messages)) > affordable:
                break
            for message in messages:
                if size >= self._sizer.window_bytes or len(burst) == MAX_MESSAGES:
                    break
                burst.append(message)
                size += len(message)
                index += 1
                stop = packet.sequence, index
            else:
                stop = packet.sequence + 1, 0
                continue
            break
        if not burst:
            raise self._over_budget()
        self._send(transport, burst)
        self._burst = _Burst(
            backlog.stream, start, stop, [len(message) for message in burst], time.monotonic()
        )
        return stop

    def _await(
        self, transport: Transport, backlog: Backlog, upto: int | None, *, rewind: bool = False
    ) -> Ack:
        """Wait for an Ack that reaches `upto`. Failing that, or with None, ask with a Hello.

        The answer to a Hello comes after everything sent before it has arrived or been lost. So a slow link
        causes no resend, and a loss needs no long timeout.
        """
        nonce = random.randrange(1, 1 << 16)
        # A server that has never heard of this stream may lack the one before it too.
        introduce = backlog.oldest == 0 or backlog.asked == 0
        previous = self._outbox.last_kept(self._node, before=backlog.stream) if introduce else None
        hello = Hello(
            nonce,
            self._hardware,
            backlog.stream,
            backlog.oldest,
            backlog.end,
            backlog.base,
            rewind,
            self._audits,
            previous[0] if previous else None,
            backlog.asked,
        )
        # A lone frame from a clock that was right needs no reading, which spares a node that powers off.
        several = backlog.asked is not None or self._outbox.totals().frames > 1
        timed = not self._audits and (several or not self._clock.was_right())
        for poll in range(_POLLS):
            if poll or upto is None:
                clock = (wire_time(time.time()), self._clock.uptime()) if timed else None
                self._send(transport, [replace(hello, clock=clock).to_bytes()])
            until = time.monotonic() + self._patience * 2**poll
            while message := transport.receive(until - time.monotonic()):
                if isinstance(message, Refusal) and message.nonce in (0, nonce):
                    self._burst = None
                    raise _refusal(message.reason, self._node)
                if isinstance(message, Ack) and message.stream == backlog.stream:
                    self._name_is_ours |= message.nonce == nonce
                    if message.nonce == nonce or (not message.nonce and message.next == upto):
                        return message
        raise NoAnswerError(self._node)

    def _learn(self, transport: Transport, backlog: Backlog, ack: Ack) -> None:
        if backlog.asked is not None:
            self.advances += ack.wanted != self._wanted
        elif not self._confirm(backlog, ack):
            self._known = self._burst = None
            now = self.backlog()
            if not ack.nonce or not now or (now.stream, now.oldest) != (backlog.stream, backlog.oldest):
                return  # Not an answer to a Hello, or a full outbox has dropped what it speaks of.
            log.warning(
                "The server has another history of this node's frames, as after a restored or copied card. "
                "It keeps both, and a new stream starts."
            )
            self._outbox.end_stream(backlog.stream)
            ack = self._await(transport, backlog, None, rewind=True)
            if not self._confirm(backlog, ack):
                raise UndeliveredError(
                    f"Another running node has a copy of the state of {self._node}. Stop one of the two."
                )
        self._known, self.news = ack, ack.news
        if not self._audits:
            self._wanted, self._latest = ack.wanted, None
            if self._budget and self._outbox.note(state.RESENDING) != bool(ack.wanted):
                self._outbox.save(state.RESENDING.set(bool(ack.wanted)))
        if ack.wants_key and backlog.asked is None:
            self._outbox.want_key(ack.stream, ack.next - 1)
        self._judge_burst(ack)

    def _confirm(self, backlog: Backlog, ack: Ack) -> bool:
        if (ack.next, ack.chain) == (backlog.oldest, backlog.base) and backlog.packets:
            return True
        keep = None if self._audits else (self._node, self._clock.steady())
        if not self._outbox.confirm(ack.stream, ack.next, ack.chain, keep):
            return False
        self.acknowledged = True
        self.advances += 1
        return True

    def _judge_burst(self, ack: Ack) -> None:
        burst, self._burst = self._burst, None
        if burst is None or burst.stream != ack.stream:
            return
        reached = ack.next, 0
        if ack.next == burst.start[0] or ack.next == burst.stop[0]:
            following = self.backlog()
            if following and following.packets and following.stream == ack.stream:
                reached = ack.next, self._rest_of(following, 0)[0]
        if reached >= burst.stop:
            seconds = time.monotonic() - burst.sent_at
            self._sizer.arrived(sum(burst.sizes), seconds)
            usual = self._patience / 2 if ack.nonce else 2 * seconds
            self._patience = min(max(usual, _MIN_PATIENCE_S), _MAX_PATIENCE_S)
            if not reached[1]:
                self._sizer.recover()
        elif reached > burst.start:
            self._sizer.lost_some(sum(burst.sizes))
        elif not self._sizer.stalled(burst.sizes[0]):
            if self._sizer.stalls >= 8:
                raise UndeliveredError(
                    "The server answers, but even the smallest messages with frames do not reach it. "
                    "Check the broker's size limit and the server's log."
                )
            return
        self.advances += 1

    def _send(self, transport: Transport, messages: list[bytes]) -> None:
        if self._budget and not self._budget.spend(sum(map(len, messages))):
            raise self._over_budget()
        for message in messages:
            transport.send(message)

    def _over_budget(self) -> OverBudgetError:
        return OverBudgetError(
            "The daily budget is spent, so frames wait in the outbox. They go as the last 24 hours free up. "
            "To send more, raise --daily-budget."
        )


def _refusal(reason: Reason, node: str) -> FlcsError:
    if reason is Reason.OTHER_HARDWARE:
        return NodeRejectedError(
            f"The name {node} belongs to another device, so this one keeps its frames. Enrol it under a name "
            f"of its own (`flcs-server enroll`, then `flcs-edge join`). If it replaces that device, run "
            f"`flcs-server rebind {node}` on the server."
        )
    if reason is Reason.DISK_FULL:
        return UndeliveredError(
            "The server's disk is full, so frames stay on this node. Free some space there."
        )
    return UndeliveredError(
        "The server cannot store frames, so they stay on this node. See the server's log."
    )


def _greet(transport: Transport, node: str, timeout: float) -> Pong:
    """Ping, ever more slowly, until the server answers."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        transport.send(PING)
        until = start + min(2 * waited + timeout / 16, timeout)
        while message := transport.receive(until - time.monotonic()):
            if isinstance(message, Pong):
                return message
    raise NoAnswerError(node)


def probe(broker: Broker, node: str, device: str, timeout: float = 10) -> Pong:
    """Ask whether the server would take this node's frames, at no cost to the budget. Raises if not."""
    with closing(MqttTransport(broker, node, timeout=timeout)) as transport:
        pong = _greet(transport, node, timeout)
    if pong.hardware not in (None, bytes.fromhex(device)):
        raise _refusal(Reason.OTHER_HARDWARE, node)
    if pong.reason:
        raise _refusal(pong.reason, node)
    return pong
