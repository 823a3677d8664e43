"""Encodes a frame within its byte limits and commits it to the outbox."""

import json
import logging
import os
import time
from dataclasses import dataclass
from typing import Any

from flcs_edge.camera import Frame
from flcs_edge.config import Config
from flcs_edge.outbox.budget import Budget, Pace
from flcs_edge.outbox.queue import Outbox, Slot
from flcs_edge.schedule import frames_a_day
from flcs_edge.uplink.two_way import HELLO_BYTES
from flcs_shared.codec.encoder import DEFAULT_QUALITY, Encoder, pack_frame
from flcs_shared.codec.sampler import Sampler
from flcs_shared.errors import ChainError, FrameTooLargeError
from flcs_shared.wire.fragments import MAX_FRAGMENTS, split
from flcs_shared.wire.health import CameraSettings
from flcs_shared.wire.packet import Flag, Packet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    packet: Packet
    bytes: int


class Recorder:
    def __init__(
        self, config: Config, outbox: Outbox, sampler: Sampler, budget: Budget | None = None
    ) -> None:
        self._config = config
        self._outbox = outbox
        self._budget = budget
        self.sampler = sampler
        """May be changed between frames, which starts a new stream."""
        self._source = json.dumps(config.source and os.path.realpath(config.source))
        self._position_note = f"position {self._source}"
        self._warm: tuple[int, Encoder] | None = None  # with the hash of its saved state
        self._full_pace = None
        if config.daily_budget is not None:
            frames = frames_a_day(config.daylight, config.interval)
            if config.once:  # Some 24 hours hold one more wake, and a node that is off cannot wait for room.
                frames += config.send_every
            if config.one_way:
                self._full_pace = Pace(config.daily_budget, frames, 0, usable=0.98)
            else:
                self._full_pace = Pace(config.daily_budget, frames, HELLO_BYTES if config.once else 0)

    @property
    def _pace(self) -> Pace | None:
        pace, config = self._full_pace, self._config
        if pace and not config.one_way and (config.audit_every or self._outbox.note("download")):
            return pace.less_side_share()
        return pace

    def position(self) -> str | None:
        """Where the last replay of this source stopped. Each source has its own."""
        position: str | None = self._outbox.note(self._position_note)
        return position

    def skip_for_budget(self) -> bool:
        """Whether this turn must be left out to pay for earlier frames. If so, it has now been counted."""
        if self._pace is None:
            return False
        credit, share = self._account(self._pace)
        if not self._pace.overdrawn(credit, share):
            return False
        self._outbox.save_notes({"credit": self._pace.after(credit, share, 0)})
        return True

    def store(self, frame: Frame, *, doubtful: bool = False) -> Stored:
        """If this raises, the outbox and the prediction state are as they were."""
        slot = self._outbox.next_slot(self._context(frame))
        flags = Flag.DOUBTFUL_CLOCK if doubtful else Flag.NONE
        if (frame.exposure and frame.exposure.gains_changed) or self._outbox.note("gains_changed"):
            flags |= Flag.GAINS_CHANGED
        resumed = self._resume(slot.encoder_state)
        packet, encoder = self._fit(resumed, frame, slot, flags)
        if self._pace and resumed and packet.key:  # The encoder chose a key frame, which may cost more.
            packet, encoder = self._fit(None, frame, slot, flags)
        return self._commit(packet, encoder, frame)

    def pass_over(self, frame: Frame) -> None:
        """Remember what a frame that is not stored would have told the next one."""
        notes: dict[str, Any] = {} if frame.position is None else {self._position_note: frame.position}
        if frame.exposure and frame.exposure.gains_changed:
            notes["gains_changed"] = True
        if notes:
            self._outbox.save_notes(notes)

    def _context(self, frame: Frame) -> str:
        """What a stream's frames share. Each folder or video is a stream apart, and single images are not."""
        source = "" if frame.position is None else f" {self._source}"
        return f"{self._config.node} {self.sampler.id}{source}{' one way' * self._config.one_way}"

    def _commit(self, packet: Packet, encoder: Encoder, frame: Frame) -> Stored:
        config = self._config
        data = packet.to_bytes()
        cost = config.cut.cost(len(data)) if config.cut else sum(map(len, split(data, config.max_packet)))
        notes: dict[str, Any] = {"frame_time": frame.time, "stored": time.time(), "gains_changed": False}
        notes |= {"node": config.node, "broker": config.destination, "budget": config.daily_budget}
        notes |= {"one_way": config.one_way, "sampler": self.sampler.id}
        if frame.position is not None:
            notes[self._position_note] = frame.position
        if self._pace:
            notes["credit"] = self._pace.after(*self._account(self._pace), cost)
        state = encoder.state()
        self._outbox.append(packet, self._context(frame), state, notes)
        self._warm = hash(state), encoder
        return Stored(packet, cost)

    def _resume(self, state: bytes | None) -> Encoder | None:
        """The encoder as the last committed frame left it, or None if a key frame must come."""
        warm, self._warm = self._warm, None
        if state is None:
            return None
        if warm and warm[0] == hash(state):
            return warm[1]
        try:
            return self._encoder(state)
        except ChainError:
            log.warning("The saved prediction state cannot be used, so this frame is a key frame.")
            return None

    def _encoder(self, state: bytes | None) -> Encoder:
        quality = self._config.quality or DEFAULT_QUALITY
        return Encoder(self.sampler, quality=quality, key_interval=self._config.key_interval, state=state)

    def _fit(self, encoder: Encoder | None, frame: Frame, slot: Slot, flags: Flag) -> tuple[Packet, Encoder]:
        key = encoder is None
        encoder = encoder or self._encoder(None)
        seen = frame.exposure
        settings = CameraSettings(seen.seconds, seen.gain, seen.red_gain, seen.blue_gain) if seen else None
        limit, most = self._limits(key)
        while True:
            try:
                return pack_frame(
                    encoder,
                    frame.rgb,
                    stream=slot.stream,
                    sequence=slot.sequence,
                    time=frame.time,
                    key=key,
                    max_bytes=limit,
                    max_packet=self._config.max_packet,
                    cut=self._config.cut,
                    flags=flags,
                    extensions=settings.to_extensions() if settings else None,
                ), encoder
            except FrameTooLargeError:
                if self._pace and limit is not None and limit >= self._pace.ceiling:
                    option = "--daily-airtime" if self._config.spreading_factor else "--daily-budget"
                    raise FrameTooLargeError(
                        f"One frame needs more than the daily budget of {self._pace.limit:,} bytes even at "
                        f"the lowest quality. Raise {option}, or give a smaller --size."
                    ) from None
                if limit is None or most is None or limit >= most:
                    raise
                limit = min(2 * limit, most)

    def _limits(self, key: bool) -> tuple[int | None, int | None]:
        """The bytes that this frame should keep to, and those that it must."""
        config, pace = self._config, self._pace
        limits = [config.max_bytes, config.max_packet and config.max_packet * MAX_FRAGMENTS]
        most = min(filter(None, [*limits, max(pace.ceiling, 1) if pace else None]), default=None)
        if pace is None or most is None:
            return most, most
        credit, share = self._account(pace)
        wanted = pace.allowance(credit, share, key=key)
        if self._budget and config.one_way and config.once and config.send_every == 1:
            # What this wake cannot pay for would wait a whole interval.
            wanted = min(wanted, max(self._budget.left(), int(share / 2)))
        return max(min(wanted, most), 1), most

    def _account(self, pace: Pace) -> tuple[float, float]:
        return self._outbox.note("credit", 0), pace.share(self._outbox.totals().bytes)
