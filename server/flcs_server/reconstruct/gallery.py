"""The PNG files under `frames` in the data folder. They are a cache: any of them can be made again."""

from __future__ import annotations

import logging
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from flcs_server.span import file_stamp
from flcs_server.store import Store, StoredFrame, space
from flcs_shared.database import transaction

if TYPE_CHECKING:
    from flcs_shared.images import Rgb

log = logging.getLogger(__name__)

DEFAULT_CAP = 10 * 10**9


def image_name(frame: StoredFrame) -> str:
    """Sorts by time. The hash keeps apart frames that share a time and a number."""
    return f"{frame.node}_{file_stamp(frame.time)}_{frame.sequence:06d}-{frame.chain[:4].hex()}.png"


def image_path(data: Path, frame: StoredFrame) -> Path:
    """Where the frame's image is, if it is still kept."""
    day = f"{datetime.fromtimestamp(frame.time, UTC):%Y-%m-%d}"
    return data / "frames" / frame.node / day / image_name(frame)


class Gallery:
    def __init__(self, store: Store, cap: int = DEFAULT_CAP) -> None:
        self._store = store
        self._cap = cap
        self._warned = False

    def save(self, frame: StoredFrame, rgb: Rgb) -> int:
        """Write the image if there is room. Returns its size, or 0."""
        from flcs_shared.images import write_png

        if not self._cap:
            return 0
        path, cause = image_path(self._store.data, frame), "the disk is nearly full"
        try:
            if self.trim(needed=rgb.nbytes):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_png(path, rgb)
                self._warned = False
                return path.stat().st_size
        except OSError as error:
            cause = error.strerror or str(error)
        if not self._warned:
            self._warned = True
            log.warning("New images are not kept (%s). `flcs-server frames` makes them on demand.", cause)
        return 0

    def trim(self, needed: int = 0) -> bool:
        """Delete the oldest images past the cap or the disk's room. Returns whether `needed` bytes fit."""
        (kept,) = self._store.db.execute("SELECT total(image_bytes) FROM nodes").fetchone()
        excess = max(kept - self._cap, needed - space.room_for_images(self._store.data))
        while excess > 0 and (oldest := self._store.select("f.image_bytes > 0 ORDER BY f.id LIMIT 256")):
            with transaction(self._store.db):
                for frame in oldest:
                    if excess > 0:
                        self._delete(frame)
                        excess -= frame.image_bytes
        return bool(excess <= 0)

    def _delete(self, frame: StoredFrame) -> None:
        path = image_path(self._store.data, frame)
        with suppress(OSError):  # Already gone, or others are left in the day's folder.
            path.unlink()
            path.parent.rmdir()
        self._store.db.execute("UPDATE frames SET image_bytes = 0 WHERE id = ?", (frame.id,))
