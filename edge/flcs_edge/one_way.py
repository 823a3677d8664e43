"""Empties the outbox into a link that acknowledges nothing. A frame is deleted once it has been handed over."""

import base64
import math
import time
from collections.abc import Callable
from typing import Any

from flcs_edge.budget import Budget
from flcs_edge.channel import Channel
from flcs_edge.clock import Clock
from flcs_edge.outbox import Backlog, Outbox
from flcs_edge.sender import OverBudgetError
from flcs_edge.shield import Shield
from flcs_shared.airtime import airtime
from flcs_shared.protocol import extend_chain
from flcs_shared.symbols import Cut


class OneWaySender:
    """Stands in for `Sender`. Messages are written down before the first goes, so a restart carries on."""

    acknowledged = False

    def __init__(
        self, outbox: Outbox, clock: Clock, cut: Cut, budget: Budget | None, spreading_factor: int | None
    ) -> None:
        self._outbox = outbox
        self._cut = cut
        self._budget = budget
        self._spreading_factor = spreading_factor
        self._paid_for: bytes | None = None
        self.advances = 0
        if not clock.synced:  # No server will ever give the time, so the node's own clock has to do.
            clock.sync(time.time())
        if budget:
            budget.settle()

    def start(self, channel: Channel) -> None:
        """There is nobody to greet."""

    def stop(self) -> None:
        """Progress is saved as it is made."""

    def backlog(self) -> Backlog | None:
        return self._outbox.backlog(max_bytes=1, max_packets=1)

    def check_budget(self, backlog: Backlog) -> None:
        """Each message is paid for as it goes."""

    def advance(self, channel: Channel, backlog: Backlog) -> None:
        """Hand over what is left of the oldest frame."""
        upto, chain = backlog.oldest, backlog.base
        for held in backlog.packets:
            upto, chain = upto + 1, extend_chain(chain, held.data)
            messages = self._queue(chain.hex(), held.data)
            for index in range(self._outbox.note("handed", 0), len(messages)):
                self._send(channel.send, messages[index])
                self._outbox.save_notes({"handed": index + 1})
                self.advances += 1
        self._outbox.confirm(backlog.stream, upto, chain)
        self.advances += 1

    def send_aside(self, channel: Channel, packet: bytes) -> bool:
        """Send a health packet, unless the budget has no room for it."""
        try:
            for message in self._shielded(packet, lambda _: {}):
                self._send(channel.send, message)
        except OverBudgetError:
            return False
        return True

    def _queue(self, name: str, data: bytes) -> list[bytes]:
        """The frame's messages: those made before, if they still fit the link."""
        saved_name, saved = self._outbox.note("queue", (None, []))
        messages = list(map(base64.b64decode, saved))
        if saved_name == name and max(map(len, messages)) <= self._cut.max_packet:
            return messages
        return self._shielded(
            data, lambda made: {"queue": (name, [base64.b64encode(m).decode() for m in made]), "handed": 0}
        )

    def _shielded(self, data: bytes, notes: Callable[[list[bytes]], dict[str, Any]]) -> list[bytes]:
        saved = self._outbox.note("shield")
        shield = Shield.from_json(saved) if saved else Shield()
        messages = shield.messages(data, self._cut)
        self._outbox.save_notes({"shield": shield.to_json(), **notes(messages)})
        return messages

    def _send(self, send: Callable[[bytes], None], message: bytes) -> None:
        """A message that the modem refuses was not on the air, so trying it again costs nothing more."""
        if self._budget and message != self._paid_for and not self._budget.spend(self._charge(message)):
            raise OverBudgetError("The daily budget is spent. Frames wait in the outbox until it has room.")
        self._paid_for = message
        send(message)

    def _charge(self, message: bytes) -> int:
        """On LoRa, a message costs the share of a full one's bytes that it takes of its airtime."""
        if self._spreading_factor is None:
            return len(message)
        full, factor = self._cut.max_packet, self._spreading_factor
        return math.ceil(full * (airtime(len(message), factor) / airtime(full, factor)))
