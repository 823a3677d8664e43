"""The measurements of any stored frame, from the packets back to its key frame.

Each node's prediction state is cached on disk. Whatever goes wrong with that cache costs only time.
"""

from __future__ import annotations

import functools
import os
import shutil
import sqlite3
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from flcs_server.store import Store, StoredFrame
from flcs_shared.codec.body import MAX_KEY_INTERVAL, read_format
from flcs_shared.codec.sampler import Sampler
from flcs_shared.codec.state import CodecState
from flcs_shared.codec.unpack import Measurements, Unpacker
from flcs_shared.errors import ChainError, ModelError, PacketError
from flcs_shared.storage.sqlite import is_damage

FOLDER = "states"

_SHARE = 4  # It may take a quarter of the free space.
_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_SET_UP = """
    PRAGMA page_size = 65536; PRAGMA auto_vacuum = FULL; PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS states_1 (
        id INTEGER PRIMARY KEY, node TEXT UNIQUE, frame INTEGER, chain BLOB, sampler TEXT, snapshot BLOB)
"""

_WARM_PIXELS = 32 * 640 * 480
_WARM_STREAMS = 256
_SAVE_EVERY = 8  # frames between saves of a stream in memory, since the process may be killed at any time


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


class NoModelError(ModelError):
    def __init__(self, sampler: str) -> None:
        super().__init__(
            f"Frames wait for the model of sampler {sampler}. Give its file to `flcs-server add-model`."
        )
        self.sampler = sampler


@dataclass(frozen=True)
class Unpacked:
    sampler: str
    measurements: Measurements


@dataclass(frozen=True)
class _Head:
    """A stream's unpacker, just after `frame`."""

    frame: StoredFrame
    sampler: str
    unpacker: Unpacker
    pixels: int = 0
    unsaved: int = 0  # frames since it was last saved


class Chains:
    """Remembers where each stream stands, so that a next frame costs one unpack and not a whole run.

    The streams used last stay in memory, and the others go to disk. A cache with a `name` lies in the
    data folder, and lasts across restarts. Losing either costs only time.
    """

    def __init__(self, store: Store, name: str | None = None, *, warm_pixels: int = _WARM_PIXELS) -> None:
        self._store = store
        self._warm_pixels = warm_pixels
        self._warm: OrderedDict[int, _Head] = OrderedDict()
        self._sampler = functools.lru_cache(16)(self._load_sampler)
        self._cache = StateCache(store.data / FOLDER / f"{name}.sqlite" if name else None)
        self._lasting = bool(name)
        self.unpacked = 0
        """How many packets have been unpacked, replays included."""

    def close(self) -> None:
        self._cache.close()

    def unpack(self, frame: StoredFrame) -> Unpacked:
        """Raises NoModelError, or another ModelError or PacketError for a frame that cannot be decoded."""
        head = self._warm.pop(frame.stream, None) or self._restore(frame)
        run = self._run(frame, head.frame.id if head else None)
        if head and not run[0].key:
            with suppress(PacketError):  # No frame is blamed for what may be a saved state's fault.
                return self._follow(head, run)
            run = self._run(frame, None)
        sampler = read_format(self._store.frames.packet(run[0]).body).sampler_id
        return self._follow(_Head(run[0], sampler, Unpacker(self._sampler(sampler))), run)

    def _follow(self, head: _Head, run: list[StoredFrame]) -> Unpacked:
        for frame in run:
            measurements = head.unpacker.unpack(self._store.frames.packet(frame).body, key=frame.key)
            self.unpacked += 1
        pixels = measurements.width * measurements.height
        self._keep(replace(head, frame=frame, pixels=pixels, unsaved=head.unsaved + len(run)))
        return Unpacked(head.sampler, measurements)

    def _run(self, frame: StoredFrame, known: int | None) -> list[StoredFrame]:
        """The frames up to `frame` from its key frame, or from the one after row `known`."""
        run = [frame]
        while not run[-1].key:
            parent = self._store.frames.parent(run[-1])
            if parent is None:
                raise ChainError(
                    f"It is predicted from frame {run[-1].sequence - 1}, which is missing. "
                    "The next key frame mends the stream."
                )
            if parent.id == known:
                break
            if len(run) > MAX_KEY_INTERVAL:
                raise ChainError("It lies too far from its key frame. The next key frame mends the stream.")
            run.append(parent)
        return run[::-1]

    def _load_sampler(self, sampler: str) -> Sampler:
        if (model := self._store.models.for_sampler(sampler)) is None:
            raise NoModelError(sampler)
        return Sampler.from_bytes(self._store.models.sampler_file(model))

    def _keep(self, head: _Head) -> None:
        if self._lasting and head.unsaved >= _SAVE_EVERY:
            self._save(head)
            head = replace(head, unsaved=0)
        self._warm[head.frame.stream] = head
        while len(self._warm) > 1 and (
            len(self._warm) > _WARM_STREAMS or sum(h.pixels for h in self._warm.values()) > self._warm_pixels
        ):
            self._save(self._warm.popitem(last=False)[1])

    def _save(self, head: _Head) -> None:
        if head.unsaved and (state := head.unpacker.state) and state.states:
            frame, snapshot = head.frame, state.to_bytes()
            self._cache.put(frame.node, CachedState(frame.id, frame.chain, head.sampler, snapshot))

    def _restore(self, wanted: StoredFrame) -> _Head | None:
        if wanted.key or not (saved := self._cache.get(wanted.node)):
            return None
        frame = self._store.frames.get(saved.frame)
        if (
            frame
            and (frame.chain, frame.stream) == (saved.chain, wanted.stream)
            and frame.sequence < wanted.sequence
        ):
            with suppress(ChainError):
                snapshot = CodecState.from_bytes(saved.snapshot, saved.sampler)
                return _Head(frame, saved.sampler, Unpacker(self._sampler(saved.sampler), snapshot))
        return None
