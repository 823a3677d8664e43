"""Cuts packets into the messages of a one-way link, and adds parity that also covers the frames before.

So what a frame's own parity cannot mend, the next frames' can, which saves those predicted from it too.
"""

import base64
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from flcs_shared.packet import Packet
from flcs_shared.symbols import MAX_SPAN, POSITIONS, Cut, Mark, Message, times, to_bytes

# More would mend longer outages, and leave frames unprotected for longer after worse ones.
_COVERED_FRAMES = 6
_GROUP = 64  # symbols, after which parity is sent at the latest


@dataclass
class Shield:
    tag: int = field(default_factory=lambda: secrets.randbits(16))
    position: int = 0
    """Of the next symbol."""
    frame: int = 0
    starts: list[int] = field(default_factory=list)
    """The positions at which the covered frames start."""
    recent: list[bytes] = field(default_factory=list, repr=False)

    def messages(self, data: bytes, cut: Cut) -> list[bytes]:
        """All that is sent for the next packet. Only a frame brings parity."""
        pieces = [data[at : at + cut.piece] for at in range(0, len(data), cut.piece)]
        if self.position + len(pieces) > POSITIONS:
            self.tag, self.position = (self.tag + 1) & 0xFFFF, 0
            self.forget()
        if any(len(symbol) > cut.piece + 1 for symbol in self.recent):
            self.recent = []  # Their parity would not fit the link any more.
        packet = Packet.from_bytes(data)
        if packet.is_frame:
            self.frame, self.starts = packet.sequence, [*self.starts, self.position][-_COVERED_FRAMES:]
        else:
            cut = replace(cut, parity=0)
        messages: list[Message] = []
        rows = 0
        for count, piece in enumerate(pieces, 1):
            last = count == len(pieces)
            self.recent.append(piece + Mark(self.frame, count == 1, last).to_bytes())
            messages.append(Message(self.tag, self.position, self.recent[-1]))
            self.position += 1
            if last or count % _GROUP == 0:
                del self.recent[: -min(self.position - min(self.starts, default=0), MAX_SPAN)]
                messages += map(self._parity, range(cut.parity_count(count) - rows))
                rows = cut.parity_count(count)
        return [message.to_bytes() for message in messages]

    def forget(self) -> None:
        """Let later parity cover nothing that came before."""
        self.starts, self.recent = [], []

    def _parity(self, row: int) -> Message:
        blank, total = Message(self.tag, self.position - 1, b"", len(self.recent), row), 0
        for factor, symbol in zip(blank.factors(), self.recent, strict=True):
            total ^= times(factor, symbol)
        return replace(blank, value=to_bytes(total))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"recent": [base64.b64encode(symbol).decode() for symbol in self.recent]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Shield":
        return replace(cls(**saved), recent=list(map(base64.b64decode, saved["recent"])))
