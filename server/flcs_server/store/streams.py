"""The server's half of the protocol: where each stream stands, and what is missing from it."""

from dataclasses import dataclass

from flcs_server.store import State, Store
from flcs_shared.wire.packet import Flag, Packet, wire_time
from flcs_shared.wire.protocol import CHAIN_START, Ack, Hello, extend_chain

_FUTURE_S = 86_400
_NO_LONGER_HELD = (
    "and the node no longer holds them. "
    "The cause is a full, damaged or replaced outbox, or a store restored from a backup."
)
_LOST_ON_THE_WAY = "lost on a one-way link. Later packets may still mend them. If it recurs, raise --parity."


@dataclass(frozen=True)
class _Stream:
    id: int
    next: int
    chain: bytes
    extent: int
    wants_key: bool
    audits: bool


class NodeStreams:
    """One node's streams, for use inside a transaction."""

    def __init__(self, store: Store, node: str, now: float) -> None:
        self._store = store
        self._db = store.db
        self._now = now
        self.name = node
        (self.id,) = self._db.execute(
            "INSERT INTO nodes (name, last_seen) VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET last_seen = excluded.last_seen RETURNING id",
            (node, now),
        ).fetchall()[0]

    def ack(self, label: int, nonce: int = 0, partials: dict[int, int] | None = None) -> Ack | None:
        stream = self._find(label)
        if stream is None:
            return None
        begun = [item for item in (partials or {}).items() if item[0] >> 12 == stream.next & 0xFFF]
        news = self._db.execute("SELECT 1 FROM offers WHERE node = ?", (self.id,)).fetchone() is not None
        return Ack(
            nonce, label, stream.next, stream.chain, stream.wants_key, begun[-1] if begun else None, news
        )

    def hello(self, hello: Hello) -> None:
        """Move the stream to where the node can go on from, and record what it no longer holds."""
        self._db.execute("DELETE FROM one_way_nodes WHERE node = ?", (self.id,))
        stream = self._find(hello.stream) or self._inherit(hello) or self._start(hello.stream, hello.audits)
        if not stream.audits:
            self._db.execute(
                "UPDATE streams SET announced = max(announced, ?) WHERE id = ?", (hello.end, stream.id)
            )
            self._skip_to(stream.id, stream.extent, hello.oldest)
        gap = self._gap_from(stream.id, hello.oldest)
        can_fill = gap is not None and gap[0] < min(stream.next, hello.end)
        if hello.oldest <= stream.next and not hello.rewind and not can_fill:
            return
        self._db.execute(
            "UPDATE streams SET next = ?, chain = ? WHERE id = ?", (hello.oldest, hello.base, stream.id)
        )
        if hello.oldest and not self._has(stream.id, hello.oldest - 1, hello.base):
            self._db.execute("UPDATE streams SET broken = ? WHERE id = ?", (hello.oldest - 1, stream.id))

    def add(self, packet: Packet, data: bytes) -> None:
        """Store the packet if it is the stream's next. Any other is a repeat, or will be sent again."""
        stream = self._find(packet.stream)
        if stream is None and packet.sequence == 0:
            stream = self._start(packet.stream, not packet.is_frame)
        if stream is None or packet.sequence != stream.next:
            return
        chain = extend_chain(stream.chain, data)
        self._db.execute(
            "UPDATE streams SET next = next + 1, chain = ?, extent = max(extent, next + 1), "
            "last_key = CASE WHEN ? THEN next ELSE last_key END WHERE id = ?",
            (chain, packet.key, stream.id),
        )
        self._keep(stream, packet, data, stream.chain, chain)

    def add_one_way(self, packet: Packet, data: bytes) -> None:
        """Store a packet that will not be sent again, wherever it lies in its stream."""
        self._db.execute("INSERT OR IGNORE INTO one_way_nodes VALUES (?)", (self.id,))
        stream = self._find(packet.stream) or self._start(packet.stream)
        self._skip_to(stream.id, stream.extent, packet.sequence, _LOST_ON_THE_WAY)
        self._db.execute(
            "UPDATE streams SET extent = max(extent, ?) WHERE id = ?", (packet.sequence + 1, stream.id)
        )
        self._keep(stream, packet, data, CHAIN_START, extend_chain(CHAIN_START, data))
        if not self._db.execute("SELECT 1 FROM gaps WHERE node = ?", (self.id,)).fetchone():
            self._db.execute(
                "DELETE FROM problems WHERE node = ?1 AND (kind = 'gap' OR kind = 'undecodable' "
                "AND NOT (SELECT undecodable FROM nodes WHERE id = ?1))",
                (self.id,),
            )

    def _keep(self, stream: _Stream, packet: Packet, data: bytes, base: bytes, chain: bytes) -> None:
        if packet.sequence < stream.extent:
            came_one_way = extend_chain(CHAIN_START, data)
            if any(self._has(stream.id, packet.sequence, known) for known in (chain, came_one_way)):
                return
            if not stream.audits and not self._fill(stream.id, packet.sequence):
                self._store.nodes.report(
                    self.name,
                    "conflict",
                    f"Two different frames came as number {packet.sequence} of one stream, as after a "
                    "restored or copied card. Both are kept.",
                )
        flags = packet.flags | (Flag.DOUBTFUL_CLOCK if packet.time > self._now + _FUTURE_S else Flag.NONE)
        time = wire_time(self._now) if Flag.DOUBTFUL_CLOCK in flags else packet.time
        state = State.PENDING if packet.is_frame else State.NOT_A_FRAME
        identity = self.id, stream.id, packet.sequence, base, chain
        frame = self._db.execute(
            "INSERT INTO frames (node, stream, sequence, base, chain, kind, flags, captured, received, time, "
            "bytes, state) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*identity, packet.kind, flags.value, packet.time, self._now, time, len(data), state),
        ).lastrowid
        self._db.execute("INSERT INTO packets VALUES (?, ?)", (frame, data))
        if Flag.GAINS_CHANGED in flags:
            text = f"The colour gains changed at frame {packet.sequence}, so greenness may step there."
            self._store.nodes.report(self.name, "gains", text)

    def _find(self, label: int) -> _Stream | None:
        row = self._db.execute(
            "SELECT id, next, chain, extent, broken >= last_key, audits FROM streams "
            "WHERE node = ? AND label = ?",
            (self.id, label),
        ).fetchone()
        return _Stream(*row) if row else None

    def _inherit(self, hello: Hello) -> _Stream | None:
        """A renamed device takes its stream along, since its backlog is predicted from the frames before."""
        if not hello.oldest:
            return None
        self._db.execute(
            "UPDATE streams SET node = ? WHERE id = (SELECT s.id FROM nodes n "
            "CROSS JOIN streams s ON s.node = n.id CROSS JOIN frames f ON f.stream = s.id "
            "WHERE n.hardware = ? AND s.label = ? AND f.sequence = ? AND f.chain = ?)",
            (self.id, hello.hardware, hello.stream, hello.oldest - 1, hello.base),
        )
        return self._find(hello.stream)

    def _start(self, label: int, audits: bool = False) -> _Stream:
        """Streams of frames come oldest first, so what the node announced of earlier ones is not coming."""
        unfinished = "SELECT id, extent, announced FROM streams WHERE node = ? AND announced > extent"
        for earlier in [] if audits else self._db.execute(unfinished, (self.id,)).fetchall():
            self._skip_to(*earlier)
        added = self._db.execute(
            "INSERT INTO streams (node, label, chain, audits) VALUES (?, ?, ?, ?)",
            (self.id, label, CHAIN_START, audits),
        )
        return _Stream(added.lastrowid or 0, 0, CHAIN_START, 0, False, audits)

    def _has(self, stream: int, sequence: int, chain: bytes) -> bool:
        query = "SELECT 1 FROM frames WHERE stream = ? AND sequence = ? AND chain = ?"
        return self._db.execute(query, (stream, sequence, chain)).fetchone() is not None

    def _skip_to(self, stream: int, extent: int, end: int, cause: str = _NO_LONGER_HELD) -> None:
        if end <= extent:
            return
        self._db.execute("UPDATE streams SET extent = ? WHERE id = ?", (end, stream))
        longer = self._db.execute(
            "UPDATE gaps SET end = ? WHERE stream = ? AND end = ?", (end, stream, extent)
        )
        if not longer.rowcount:
            self._add_gap(stream, extent, end, self._now)
        self._store.nodes.report(
            self.name, "gap", f"Frames {extent} to {end - 1} of a stream are missing, {cause}"
        )

    def _gap_from(self, stream: int, sequence: int) -> tuple[int, int, float] | None:
        """The gap that holds `sequence`, or else the next after it."""
        gap: tuple[int, int, float] | None = self._db.execute(
            "SELECT first, end, noticed FROM gaps WHERE stream = ? AND end > ? ORDER BY end LIMIT 1",
            (stream, sequence),
        ).fetchone()
        return gap

    def _fill(self, stream: int, sequence: int) -> bool:
        """Take one frame out of its gap, if it is in one."""
        gap = self._gap_from(stream, sequence)
        if gap is None or gap[0] > sequence:
            return False
        first, end, noticed = gap
        self._db.execute("DELETE FROM gaps WHERE stream = ? AND end = ?", (stream, end))
        self._add_gap(stream, first, sequence, noticed)
        self._add_gap(stream, sequence + 1, end, noticed)
        if sequence + 1 == end:
            self._db.execute(
                "UPDATE frames SET state = 0 WHERE stream = ? AND sequence >= ? AND state = 3", (stream, end)
            )
        return True

    def _add_gap(self, stream: int, first: int, end: int, noticed: float) -> None:
        if first < end:
            self._db.execute(
                "INSERT INTO gaps VALUES (?, ?, ?, ?, ?)", (self.id, stream, first, end, noticed)
            )
