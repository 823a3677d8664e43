"""The tables `frames` and `packets`."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from flcs_server.store.nodes import Nodes
from flcs_shared.wire.packet import MAX_TIME, Kind, Packet
from flcs_shared.wire.protocol import CHAIN_START

_PAGE_ROWS = 1000


@dataclass(frozen=True)
class StoredFrame:
    """A row of `frames`. The fields from `sampler` on are None until reconstruction has seen it."""

    id: int
    node: str
    stream: int
    sequence: int
    base: bytes
    chain: bytes
    kind: int
    flags: int
    captured: int
    received: float
    time: int
    bytes: int
    state: int
    problem: str | None
    crashes: int
    image_bytes: int
    sampler: str | None
    model: str | None
    refine: int | None
    width: int | None
    height: int | None
    checksum: int | None

    @property
    def key(self) -> bool:
        return self.kind == Kind.KEY


_COLUMNS = ", ".join("n.name" if f.name == "node" else f"f.{f.name}" for f in fields(StoredFrame))


class Frames:
    def __init__(self, db: sqlite3.Connection, nodes: Nodes) -> None:
        self._db, self._nodes = db, nodes

    def get(self, frame_id: int) -> StoredFrame | None:
        return next(iter(self.select("f.id = ?", frame_id)), None)

    def select(self, clause: str, *values: Any) -> list[StoredFrame]:
        """The frames that an SQL clause picks from `frames f`."""
        query = f"SELECT {_COLUMNS} FROM frames f CROSS JOIN nodes n ON n.id = f.node WHERE {clause}"
        return [StoredFrame(*row) for row in self._db.execute(query, values)]

    def between(self, node: str, *, since: float = 0, until: float = MAX_TIME + 1) -> Iterator[StoredFrame]:
        """A node's frames with `since` <= time < `until`, in order of time, in flat memory."""
        node_id, after = self._nodes.id(node), (since, 0)
        while page := self.select(
            "f.node = ? AND (f.time, f.id) > (?, ?) AND f.time < ? AND f.state != 4 "
            "ORDER BY f.time, f.id LIMIT ?",
            *(node_id, *after, until, _PAGE_ROWS),
        ):
            yield from page
            after = page[-1].time, page[-1].id

    def parent(self, frame: StoredFrame) -> StoredFrame | None:
        """A frame that came one way has no chain behind it, so the nearest of the right number serves."""
        found = self.select(
            "f.stream = ?1 AND f.sequence = ?2 AND (f.chain = ?3 OR ?3 = ?4 OR (f.base = ?4 AND ?2 > 0)) "
            "ORDER BY f.chain != ?3, abs(f.id - ?5)",
            *(frame.stream, frame.sequence - 1, frame.base, CHAIN_START, frame.id),
        )
        return found[0] if found else None

    def packet_bytes(self, frame: StoredFrame) -> bytes:
        row = self._db.execute(
            "SELECT CAST(data AS BLOB) FROM packets WHERE frame = ?", (frame.id,)
        ).fetchone()
        return bytes(row[0]) if row else b""

    def packet(self, frame: StoredFrame) -> Packet:
        return Packet.from_bytes(self.packet_bytes(frame))
