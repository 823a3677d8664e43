"""Each node's prediction state, on disk. It is a cache: whatever goes wrong here costs only time."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from flcs_shared.storage.sqlite import is_damage

FOLDER = "states"

_SHARE = 4  # It may take a quarter of the free space.
_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_SET_UP = """
    PRAGMA page_size = 65536; PRAGMA auto_vacuum = FULL; PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS states_1 (
        id INTEGER PRIMARY KEY, node TEXT UNIQUE, frame INTEGER, chain BLOB, sampler TEXT, snapshot BLOB)
"""


class CachedState(NamedTuple):
    """The state after a frame. Its chain tells it from one that took its row id in a restored store."""

    frame: int
    chain: bytes
    sampler: str
    snapshot: bytes


class StateCache:
    """With no `path`, it is a file without a name, which ends with the process."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._room = 0

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def get(self, node: str) -> CachedState | None:
        with self._forgiving():
            query = "SELECT frame, chain, sampler, CAST(snapshot AS BLOB) FROM states_1 WHERE node = ?"
            for row in self._open().execute(query, (node,)).fetchall():
                return CachedState(*row)
        return None

    def put(self, node: str, state: CachedState) -> None:
        with self._forgiving():
            db = self._open()
            db.execute("INSERT OR REPLACE INTO states_1 VALUES (NULL, ?, ?, ?, ?, ?)", (node, *state))
            while db.execute(_SIZE).fetchone()[0] > self._room:
                if not db.execute("DELETE FROM states_1 WHERE id = (SELECT min(id) FROM states_1)").rowcount:
                    break

    def _open(self) -> sqlite3.Connection:
        if self._db is None:
            folder = self._path.parent if self._path else _temporary_folder()
            folder.mkdir(exist_ok=True)
            self._db = sqlite3.connect(self._path or "", isolation_level=None)
            self._db.executescript(_SET_UP)
            self._room = (shutil.disk_usage(folder).free + self._db.execute(_SIZE).fetchone()[0]) // _SHARE
        return self._db

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """Nothing is flushed to the disk, so a power cut may damage the file. It is then begun again."""
        with suppress(OSError):
            try:
                yield
            except sqlite3.Error as error:
                if self._path:
                    self.close()
                    if is_damage(error):
                        self._path.unlink()


def _temporary_folder() -> Path:
    """The one that SQLite picks."""
    folders = os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/tmp"
    return Path(next((name for name in folders if name and os.access(name, os.W_OK | os.X_OK)), "."))
