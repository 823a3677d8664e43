"""The tables `nodes` and `problems`."""

from __future__ import annotations

import logging
import sqlite3
import time
from pathlib import Path

from flcs_shared.errors import InputError
from flcs_shared.storage.sqlite import transaction

log = logging.getLogger(__name__)

_LOG_AGAIN_S = 3600


class Nodes:
    def __init__(self, db: sqlite3.Connection, data: Path) -> None:
        self._db, self._data = db, data

    def id(self, node: str) -> int:
        row = self._db.execute("SELECT id FROM nodes WHERE name = ?", (node,)).fetchone()
        if row is None:
            raise InputError(f"There is no node {node!r} in {self._data}. `flcs-server status` lists them.")
        return int(row[0])

    def names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM nodes ORDER BY name")]

    def totals(self) -> tuple[int, int]:
        """How many frames the fleet has sent, and how many of them are reconstructed."""
        row = self._db.execute("SELECT total(received), total(reconstructed) FROM nodes").fetchone()
        return int(row[0]), int(row[1])

    def unbind(self, node: str) -> None:
        """Let the next device that uses this name have it."""
        with transaction(self._db):
            node_id = self.id(node)
            self._db.execute("UPDATE nodes SET hardware = NULL WHERE id = ?", (node_id,))
            self._db.execute("DELETE FROM problems WHERE node = ? AND kind = 'hardware'", (node_id,))

    def report(self, node: str, kind: str, text: str) -> None:
        """Keep the latest problem of each kind for `status`. Logs it unless it was recently seen."""
        now, key = time.time(), (self.id(node), kind)
        last = self._db.execute("SELECT time FROM problems WHERE node = ? AND kind = ?", key).fetchone()
        if last is None or abs(now - last[0]) > _LOG_AGAIN_S:
            log.warning("%s: %s", node, text)
        self._db.execute(
            "INSERT INTO problems VALUES (?, ?, 1, ?, ?) "
            "ON CONFLICT DO UPDATE SET count = count + 1, time = excluded.time, text = excluded.text",
            (*key, now, text),
        )
