"""The measurements of any stored frame, from the packets back to its key frame."""

from __future__ import annotations

import functools
import io
import os
import pickle
import shutil
import sqlite3
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from flcs_server.store import Store, StoredFrame
from flcs_shared.body import MAX_KEY_INTERVAL, read_format
from flcs_shared.errors import ChainError, ModelError
from flcs_shared.sampler import Sampler
from flcs_shared.unpack import Measurements, Unpacker

_WARM_PIXELS = 32 * 640 * 480
_WARM_STREAMS = 256
_SHELF_SHARE = 4  # It may take a quarter of the free space.
_SHELF_SIZE = (
    "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count, pragma_page_size, pragma_freelist_count"
)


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
    """A stream's unpacker, just after the frame with this row id."""

    frame: int
    sampler: str
    pixels: int
    unpacker: Unpacker


class Chains:
    """Remembers where each stream stands, so that a next frame costs one unpack and not a whole run.

    The streams used last stay in memory. The others go to a temporary file without a name, which nothing else
    can read or write and which ends with the process. Losing either costs only time.
    """

    def __init__(self, store: Store, *, warm_pixels: int = _WARM_PIXELS) -> None:
        self._store = store
        self._warm_pixels = warm_pixels
        self._warm: OrderedDict[int, _Head] = OrderedDict()
        self._sampler = functools.lru_cache(16)(self._load_sampler)
        self._shelf = sqlite3.connect("", isolation_level=None)
        self._shelf.execute("PRAGMA journal_mode = MEMORY")
        self._shelf.execute("CREATE TABLE heads (id INTEGER PRIMARY KEY, stream INTEGER UNIQUE, state BLOB)")
        self._shelf_room = _temporary_room() // _SHELF_SHARE
        self.unpacked = 0
        """How many packets have been unpacked, replays included."""

    def close(self) -> None:
        self._shelf.close()

    def unpack(self, frame: StoredFrame) -> Unpacked:
        """Raises NoModelError, or another ModelError or PacketError for a frame that cannot be decoded."""
        head = self._warm.pop(frame.stream, None) or self._unshelve(frame.stream)
        run = self._run(frame, head.frame if head else None)
        if head is None or run[0].key:
            sampler = read_format(self._store.packet(run[0]).body).sampler_id
            unpacker = Unpacker(self._sampler(sampler))
        else:
            sampler, unpacker = head.sampler, head.unpacker
        for step in run:
            measurements = unpacker.unpack(self._store.packet(step).body, key=step.key)
            self.unpacked += 1
        self._keep(frame.stream, _Head(frame.id, sampler, measurements.width * measurements.height, unpacker))
        return Unpacked(sampler, measurements)

    def _run(self, frame: StoredFrame, known: int | None) -> list[StoredFrame]:
        """The frames up to `frame` from its key frame, or from the one after row `known`."""
        run = [frame]
        while not run[-1].key:
            parent = self._store.parent(run[-1])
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
        row = self._store.db.execute(
            "SELECT sampler_data FROM models WHERE id = ?", (self._store.model_for(sampler),)
        ).fetchone()
        if row is None:
            raise NoModelError(sampler)
        return Sampler.from_bytes(row[0])

    def _keep(self, stream: int, head: _Head) -> None:
        self._warm[stream] = head
        while len(self._warm) > 1 and (
            len(self._warm) > _WARM_STREAMS or sum(h.pixels for h in self._warm.values()) > self._warm_pixels
        ):
            self._shelve(*self._warm.popitem(last=False))

    def _shelve(self, stream: int, head: _Head) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(head)
        with suppress(sqlite3.Error):
            state = zlib.compress(buffer.getbuffer(), 1)
            self._shelf.execute("INSERT OR REPLACE INTO heads (stream, state) VALUES (?, ?)", (stream, state))
            while self._shelf.execute(_SHELF_SIZE).fetchone()[0] > self._shelf_room:
                if not self._shelf.execute(
                    "DELETE FROM heads WHERE id = (SELECT min(id) FROM heads)"
                ).rowcount:
                    break

    def _unshelve(self, stream: int) -> _Head | None:
        with suppress(sqlite3.Error):
            for (state,) in self._shelf.execute(
                "DELETE FROM heads WHERE stream = ? RETURNING state", (stream,)
            ).fetchall():
                loader = _Unpickler(io.BytesIO(zlib.decompress(state)))
                loader.sampler = self._sampler
                head: _Head = loader.load()
                return head
        return None


def _temporary_room() -> int:
    """The free bytes in the folder that SQLite picks for temporary files."""
    for folder in (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/tmp", "."):
        if folder and os.access(folder, os.W_OK | os.X_OK):
            return shutil.disk_usage(folder).free
    return 0


class _Pickler(pickle.Pickler):
    """Writes a sampler's id in place of the sampler, which many streams share."""

    def persistent_id(self, value: object) -> str | None:
        return value.id if isinstance(value, Sampler) else None


class _Unpickler(pickle.Unpickler):
    sampler: Callable[[str], Sampler]

    def persistent_load(self, sampler_id: str) -> Sampler:
        return self.sampler(sampler_id)
