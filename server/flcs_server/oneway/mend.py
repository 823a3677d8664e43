"""Joins one sender's one-way messages into packets, and solves for lost symbols as parity arrives."""

from collections import OrderedDict
from contextlib import suppress

from flcs_shared.errors import PacketError
from flcs_shared.packet import Packet
from flcs_shared.symbols import MAX_SPAN, MAX_SYMBOLS, Mark, Message, inverse, times, to_bytes

_KEPT_SYMBOLS = MAX_SYMBOLS + 4 * MAX_SPAN
_KEPT_EQUATIONS = 4 * MAX_SPAN
_KEPT_TAGS = 4


class Mender:
    """Takes messages roughly in the order of sending, with losses and repeats. Its memory is bounded."""

    def __init__(self) -> None:
        self._runs: OrderedDict[int, _Run] = OrderedDict()

    def add(self, message: Message) -> list[bytes]:
        """The packets that this message makes whole, oldest first. Each has passed its checksum."""
        run = self._runs.pop(message.tag, None)
        if run is None or run.contradicts(message):  # A restored card uses old positions again.
            run = _Run()
        self._runs[message.tag] = run
        if len(self._runs) > _KEPT_TAGS:
            self._runs.popitem(last=False)
        return run.add(message)

    def last_frame(self, tag: int) -> int:
        """The frame number in the mark of the latest symbol under this tag."""
        known = self._runs[tag].known
        return Mark.of(known[max(known)]).frame if known else 0


class _Run:
    """The symbols under one tag. Equations are in echelon form, by the position of their oldest unknown."""

    def __init__(self) -> None:
        self.known: OrderedDict[int, bytes] = OrderedDict()
        self._equations: dict[int, tuple[bytes, bytes]] = {}  # factors, the first 1, and their sum

    def contradicts(self, message: Message) -> bool:
        return not message.span and self.known.get(message.position, message.value) != message.value

    def add(self, message: Message) -> list[bytes]:
        position, found = message.position, []
        if message.span:
            start = position + 1 - message.span
            if all(at in self.known for at in range(position, start - 1, -1)):
                return []
            self._insert(start, message.factors(), message.value)
        elif position in self.known:
            return []
        else:
            self.known[position] = message.value
            found.append(position)
            if position in self._equations:
                self._insert(position, *self._equations.pop(position))
        packets, done = [], -1
        for at in sorted(found + self._solve(position)):
            if at > done and (last := self._edge(at, 1)) is not None:
                done, first = last, self._edge(at, -1)
                packets += [] if first is None else self._packet(first, last)
        while len(self.known) > _KEPT_SYMBOLS:
            self.known.popitem(last=False)
        if len(self._equations) > _KEPT_EQUATIONS:
            del self._equations[next(iter(self._equations))]
        return packets

    def _insert(self, start: int, factors: bytes, value: bytes) -> None:
        row, total = int.from_bytes(factors, "little"), int.from_bytes(value, "little")
        while row:
            if factor := row & 0xFF:
                if start in self.known:
                    total ^= times(factor, self.known[start])
                elif start in self._equations:
                    row ^= times(factor, self._equations[start][0])
                    total ^= times(factor, self._equations[start][1])
                else:
                    scale = inverse(factor)
                    factors, value = (to_bytes(times(scale, to_bytes(vector))) for vector in (row, total))
                    self._equations[start] = factors, value
                    return
            row, start = row >> 8, start + 1

    def _solve(self, near: int) -> list[int]:
        """Substitute back, from the latest equation that a message at `near` can have changed."""
        solved, reach = [], near - MAX_SPAN
        for position in sorted(self._equations, reverse=True):
            if position < reach:
                break
            factors, value = self._equations[position]
            terms = range(len(factors) - 1, 0, -1)
            if all(position + at in self.known or not factors[at] for at in terms):
                total = int.from_bytes(value, "little")
                for at in terms:
                    total ^= times(factors[at], self.known.get(position + at, b""))
                del self._equations[position]
                if total:
                    self.known[position], reach = to_bytes(total), position - MAX_SPAN
                    solved.append(position)
        return solved

    def _edge(self, position: int, step: int) -> int | None:
        """The end or the start of the packet at `position`, if no symbol is missing on the way."""
        while position in self.known:
            mark = Mark.of(self.known[position])
            if mark.last if step > 0 else mark.first:
                return position
            position += step
        return None

    def _packet(self, first: int, last: int) -> list[bytes]:
        data = b"".join(self.known[position][:-1] for position in range(first, last + 1))
        with suppress(PacketError):
            Packet.from_bytes(data)
            return [data]
        return []
