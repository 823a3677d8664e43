"""How much to send at a time, learned from what arrives.

A broker drops a message over its size limit without a word, and a slow link times a large one out. Either
would block everything behind it, so a message that does not arrive is tried again alone, and then smaller.
"""

import logging
import random

from flcs_edge.outbox import state
from flcs_edge.outbox.queue import Outbox
from flcs_shared.wire.fragments import MIN_MESSAGE_BYTES, smallest_message, split

log = logging.getLogger(__name__)

LARGEST_MESSAGE = 256 << 10
MAX_MESSAGES = 128  # Far below the 1,000 that Mosquitto queues.

_MAX_WINDOW = 1 << 20
_CHEAP_SIZE = 4096  # Down to here, splitting costs under 1%, so one failure is reason enough.
_STRIKES = 3
_SLOW_S = 20


class BurstSizer:
    def __init__(self, outbox: Outbox, max_packet: int | None) -> None:
        self._outbox = outbox
        self._most = min(max_packet or LARGEST_MESSAGE, LARGEST_MESSAGE)
        self.message_bytes = min(outbox.note(state.MESSAGE_BYTES) or self._most, self._most)
        self.window_bytes = 16 << 10
        self.stalls = 0

    def split(self, packet: bytes) -> list[bytes]:
        return split(packet, max(self.message_bytes, smallest_message(len(packet))))

    def arrived(self, sent_bytes: int, seconds: float) -> None:
        self.stalls = 0
        grown = min(max(self.window_bytes, 2 * sent_bytes), _MAX_WINDOW)
        self.window_bytes = max(sent_bytes // 2, 1) if seconds > _SLOW_S else grown

    def lost_some(self, sent_bytes: int) -> None:
        self.stalls = 0
        self.window_bytes = max(sent_bytes // 2, 1)

    def stalled(self, first_bytes: int) -> bool:
        """Not even the burst's first message arrived. Returns whether messages will now be smaller."""
        self.stalls += 1
        self.window_bytes = 1
        if first_bytes <= MIN_MESSAGE_BYTES or (first_bytes <= _CHEAP_SIZE and self.stalls < _STRIKES):
            return False
        before = self.message_bytes
        self._resize(max(first_bytes // (4 if first_bytes > 4 * _CHEAP_SIZE else 2), MIN_MESSAGE_BYTES))
        if self.message_bytes < before:
            self.last_chance()  # Until something arrives, each further failure halves again.
            log.warning(
                "A message of %d bytes did not arrive, so they are now cut at %d. If the broker limits their "
                "size, set --max-packet to that limit.",
                first_bytes,
                self.message_bytes,
            )
        return self.message_bytes < before

    def last_chance(self) -> None:
        """Let the next failure cut messages smaller, whatever their size."""
        self.stalls = _STRIKES - 1

    def recover(self) -> None:
        """Now and then try larger messages. By chance, since a node that powers off has no count to keep."""
        if self.message_bytes < self._most and random.random() < 1 / 256:
            self._resize(min(2 * self.message_bytes, self._most))

    def _resize(self, size: int) -> None:
        self.message_bytes = size
        self._outbox.save(state.MESSAGE_BYTES.set(size))
