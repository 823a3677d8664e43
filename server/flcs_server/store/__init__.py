"""The archive: packets and the models that read them, in one SQLite file."""

from __future__ import annotations

import hashlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from flcs_server.store.schema import MIGRATIONS, State
from flcs_shared.errors import InputError
from flcs_shared.storage.sqlite import StorageError, is_damage, migrate, transaction, version
from flcs_shared.wire.packet import MAX_TIME, Kind, Packet
from flcs_shared.wire.protocol import CHAIN_START

if TYPE_CHECKING:
    from flcs_model.model import Model

__all__ = ["FILE", "State", "Store", "StoredFrame"]

log = logging.getLogger(__name__)

FILE = "store.db"

_PAGE_ROWS = 1000
_LOG_AGAIN_S = 3600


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


class Store:
    """One connection, for one thread. Any number may be open on a folder, in any process."""

    def __init__(self, data: Path, *, create: bool = False) -> None:
        self.data = data
        self.path = data / FILE
        if create:
            data.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not self.path.is_file():
            raise InputError(
                f"There is no store in {data}. Run `flcs-server listen`, or give its --data folder."
            )
        with self._explained():
            self.db = sqlite3.connect(self.path, timeout=60, isolation_level=None)
            try:
                if not create and not version(self.db):
                    raise InputError(
                        f"{self.path} is empty, or is not a flcs store. Check --data, or restore a backup."
                    )
                for pragma in ("journal_mode = WAL", "synchronous = FULL", "journal_size_limit = 67108864"):
                    self.db.execute(f"PRAGMA {pragma}")
                migrate(self.db, MIGRATIONS, self.path)
            except BaseException:
                self.db.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.db.close()
        if isinstance(error, sqlite3.Error):
            raise self.explain(error) from error

    def explain(self, error: sqlite3.Error) -> StorageError:
        if is_damage(error):
            return StorageError(
                f"{self.path} is damaged ({error}). Keep it, and restore a backup to a new folder."
            )
        return StorageError(f"Cannot use {self.path} ({error}). Check the free space and the permissions.")

    def select(self, clause: str, *values: Any) -> list[StoredFrame]:
        """The frames that an SQL clause picks from `frames f`."""
        query = f"SELECT {_COLUMNS} FROM frames f CROSS JOIN nodes n ON n.id = f.node WHERE {clause}"
        return [StoredFrame(*row) for row in self.db.execute(query, values)]

    def frames(self, node: str, *, since: float = 0, until: float = MAX_TIME + 1) -> Iterator[StoredFrame]:
        """A node's frames with `since` <= time < `until`, in order of time, in flat memory."""
        node_id, after = self.node_id(node), (since, 0)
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
        row = self.db.execute(
            "SELECT CAST(data AS BLOB) FROM packets WHERE frame = ?", (frame.id,)
        ).fetchone()
        return bytes(row[0]) if row else b""

    def packet(self, frame: StoredFrame) -> Packet:
        return Packet.from_bytes(self.packet_bytes(frame))

    def node_id(self, node: str) -> int:
        row = self.db.execute("SELECT id FROM nodes WHERE name = ?", (node,)).fetchone()
        if row is None:
            raise InputError(f"There is no node {node!r} in {self.data}. `flcs-server status` lists them.")
        return int(row[0])

    def node_names(self) -> list[str]:
        return [name for (name,) in self.db.execute("SELECT name FROM nodes ORDER BY name")]

    def unbind(self, node: str) -> None:
        """Let the next device that uses this name have it."""
        with transaction(self.db):
            node_id = self.node_id(node)
            self.db.execute("UPDATE nodes SET hardware = NULL WHERE id = ?", (node_id,))
            self.db.execute("DELETE FROM problems WHERE node = ? AND kind = 'hardware'", (node_id,))

    def add_model(self, model: Model, *, chosen: bool = True) -> None:
        """Copy a model in. A chosen one takes over its sampler's frames from now on."""
        data, sampler = model.to_bytes(), model.sampler.to_bytes()
        self.db.execute(
            "INSERT INTO models VALUES (?, ?, ?, (SELECT coalesce(max(rank), 0) + 1 FROM models), ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET chosen = excluded.chosen, rank = excluded.rank, "
            "sha256 = excluded.sha256, sampler_data = excluded.sampler_data, data = excluded.data "
            "WHERE excluded.chosen OR chosen < 0",
            (model.id, model.sampler.id, chosen, model_digest(sampler, data), sampler, data),
        )

    def keep_model(self, model: Model) -> None:
        """Copy in a model that is meant for some nodes only. It takes over nobody's frames."""
        with transaction(self.db):
            if not self.db.execute("SELECT 1 FROM models WHERE id = ?", (model.id,)).fetchone():
                self.add_model(model, chosen=False)
                self.db.execute("UPDATE models SET chosen = -1 WHERE id = ?", (model.id,))

    def model_for(self, sampler_id: str, node: str | None = None) -> str | None:
        """The model for a sampler's frames: the last that was rolled out to `node`, else everybody's."""
        row = (
            self.db.execute(
                "SELECT model FROM rollouts WHERE node = (SELECT id FROM nodes WHERE name = ?) "
                "AND sampler = ? AND undone IS NULL ORDER BY id DESC",
                (node, sampler_id),
            ).fetchone()
            or self.db.execute(
                "SELECT id FROM models WHERE sampler = ? "
                "ORDER BY chosen DESC, CASE WHEN chosen < 0 THEN rank ELSE -rank END",
                (sampler_id,),
            ).fetchone()
        )
        return str(row[0]) if row else None

    def report(self, node: str, kind: str, text: str) -> None:
        """Keep the latest problem of each kind for `status`. Logs it unless it was recently seen."""
        now, key = time.time(), (self.node_id(node), kind)
        last = self.db.execute("SELECT time FROM problems WHERE node = ? AND kind = ?", key).fetchone()
        if last is None or abs(now - last[0]) > _LOG_AGAIN_S:
            log.warning("%s: %s", node, text)
        self.db.execute(
            "INSERT INTO problems VALUES (?, ?, 1, ?, ?) "
            "ON CONFLICT DO UPDATE SET count = count + 1, time = excluded.time, text = excluded.text",
            (*key, now, text),
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self.explain(error) from error


def model_digest(sampler_data: bytes, data: bytes) -> str:
    return hashlib.sha256(sampler_data + data).hexdigest()
