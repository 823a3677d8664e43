"""Takes audits and sends them when no frame waits. They have their own outbox, so they never displace one."""

import logging
import math
from contextlib import suppress

from flcs_edge import schedule
from flcs_edge.config import MIN_AUDIT_BYTES, Config
from flcs_edge.outbox import state
from flcs_edge.outbox.budget import Share
from flcs_edge.outbox.clock import Clock
from flcs_edge.outbox.queue import Outbox
from flcs_edge.uplink.transport import Transport
from flcs_edge.uplink.two_way import HELLO_BYTES, TwoWaySender
from flcs_shared.audit import ENVELOPE_BYTES, Audit, choose_box, make_evidence
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.errors import FlcsError
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.files import make_private_folder
from flcs_shared.storage.sqlite import StorageError
from flcs_shared.terminal.console import LogOnce
from flcs_shared.wire.fragments import largest_packet
from flcs_shared.wire.packet import Flag, Kind, Packet
from flcs_shared.wire.protocol import extend_chain

log = logging.getLogger(__name__)

FOLDER = "audits"

_USABLE = 0.9  # of the share. The rest is for the protocol and resends.
_WAITING_DAYS = 2


class Audits:
    """Queues audits, and sends them when no frame waits."""

    def __init__(self, config: Config, frames: Outbox, clock: Clock, share: Share | None) -> None:
        folder = config.state / FOLDER
        make_private_folder(folder)
        self._outbox = Outbox(folder, frames.hardware)
        self._sender = TwoWaySender(self._outbox, clock, config.node, share, config.max_packet, audits=True)
        self._config = config
        self._frames = frames
        self._share = share
        self._every = config.audit_every or 1
        self._run = min(config.audit_run, self._every)
        self._log_once = LogOnce(log)
        cap = config.audit_outbox_bytes
        room = min(config.audit_bytes or cap, cap // self._run)
        if share:
            a_day = schedule.frames_a_day(config.daylight, config.interval) * self._run / self._every
            room = min(room, int(_USABLE * share.limit / max(math.ceil(a_day), 2)) - HELLO_BYTES)
            cap = min(cap, max(_WAITING_DAYS * share.limit, self._run * room))
        self._cap = max(cap, self._run * MIN_AUDIT_BYTES)
        self._room = largest_packet(max(room, MIN_AUDIT_BYTES), config.max_packet) - ENVELOPE_BYTES

    def close(self) -> None:
        with suppress(StorageError):
            if self._config.once:
                self._sender.stop()
        self._outbox.close()

    def take(self, frame: Packet, rgb: Rgb) -> None:
        """Audit a frame that has just been stored, if it is its turn. A failure costs only the audit."""
        place = frame.sequence % self._every
        if place >= self._run:
            return
        try:
            self._store(frame, rgb, place)
            self._log_once.reset()
        except StorageError as error:
            self._log_once(f"An audit was left out. {error}")

    def due(self) -> bool:
        while backlog := self._sender.backlog():
            cost = self._sender.cost(backlog)
            if not self._share or cost <= self._share.left():
                return True
            if cost <= self._share.limit or not backlog.packets:
                return False
            chain = extend_chain(backlog.base, backlog.packets[0].data)
            self._outbox.confirm(backlog.stream, backlog.oldest + 1, chain)
            log.warning("An audit was dropped, since it was taken under a larger daily budget.")
        return False

    def run(self, transport: Transport) -> None:
        try:
            # Asked in this order, so that no audit arrives before its frame.
            if (backlog := self._sender.backlog()) and not self._frames.totals().frames:
                self._sender.advance(transport, backlog)
        except FlcsError:
            self._sender.forget()
            raise

    def _store(self, frame: Packet, rgb: Rgb, place: int) -> None:
        outbox = self._outbox
        check = frame.to_bytes()[-4:]
        run = [frame.stream, frame.sequence - place, *rgb.shape]
        earlier, box = outbox.note(state.CROP)
        if earlier != run:  # A run keeps one crop, so that its pictures are a time-lapse.
            box = choose_box(rgb, self._room, check)
        evidence = make_evidence(rgb, box, self._room, check)
        audit = Audit(
            frame.stream, frame.sequence, check, place, self._config.quality or DEFAULT_QUALITY, *evidence
        )
        slot = outbox.next_slot(self._config.node)
        flags = frame.flags & Flag.DOUBTFUL_CLOCK
        packet = Packet(Kind.AUDIT, slot.stream, slot.sequence, frame.time, audit.to_bytes(), flags)
        if outbox.totals().bytes + len(packet.to_bytes()) > self._cap:
            raise StorageError("Too many wait to be sent. If that lasts, raise --audit-every.")
        outbox.append(packet, self._config.node, lambda _state: None, state.CROP.set((run, box)))
