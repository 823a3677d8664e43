"""A stored frame's image: from the cache of PNG files under `frames`, or else made again from its packets."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from PIL import Image

from flcs_server.reconstruct.chains import Chains
from flcs_server.reconstruct.models import ModelCache
from flcs_server.store import State, Store, StoredFrame, folder
from flcs_server.times import file_stamp
from flcs_shared.errors import ModelError, PacketError
from flcs_shared.extras import require
from flcs_shared.images.files import write_png
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.console import LogOnce

log = logging.getLogger(__name__)


def image_name(frame: StoredFrame) -> str:
    """Sorts by time. The hash keeps apart frames that share a time and a number."""
    return f"{frame.node}_{file_stamp(frame.time)}_{frame.sequence:06d}-{frame.chain[:4].hex()}.png"


def image_path(data: Path, frame: StoredFrame) -> Path:
    """Where the frame's image is, if it is still kept."""
    day = f"{datetime.fromtimestamp(frame.time, UTC):%Y-%m-%d}"
    return data / "frames" / frame.node / day / image_name(frame)


class ImageCache:
    def __init__(self, store: Store, cap: int = folder.IMAGE_CAP) -> None:
        self._store = store
        self._cap = cap
        self._warn = LogOnce(log, most=1)

    def save(self, frame: StoredFrame, rgb: Rgb) -> int:
        """Write the image if there is room. Returns its size, or 0."""
        if not self._cap:
            return 0
        path, cause = image_path(self._store.data, frame), "the disk is nearly full"
        try:
            if self.trim(needed=rgb.nbytes):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_png(path, rgb)
                self._warn.reset()
                return path.stat().st_size
        except OSError as error:
            cause = error.strerror or str(error)
        self._warn(f"New images are not kept ({cause}). `flcs-server frames` makes them on demand.")
        return 0

    def trim(self, needed: int = 0) -> bool:
        """Delete the oldest images past the cap or the disk's room. Returns whether `needed` bytes fit."""
        over_cap = self._store.nodes.image_bytes() - self._cap
        excess = max(over_cap, needed - folder.room_for_images(self._store.data))
        while excess > 0 and (oldest := self._store.frames.oldest_with_images(256)):
            with transaction(self._store.db):
                for frame in oldest:
                    if excess > 0:
                        self._delete(frame)
                        excess -= frame.image_bytes
        return excess <= 0

    def _delete(self, frame: StoredFrame) -> None:
        path = image_path(self._store.data, frame)
        with suppress(OSError):  # Already gone, or others are left in the day's folder.
            path.unlink()
            path.parent.rmdir()
        self._store.frames.forget_image(frame)


class Images:
    """An image that is no longer kept is made again with the model and refinement that first made it.

    That is cheap for frames asked for in order, and otherwise unpacks everything since the last key frame.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._models = ModelCache(store)
        self._chains = Chains(store)

    def close(self) -> None:
        self._chains.close()

    def get(self, frame: StoredFrame) -> Rgb | None:
        """None if the frame cannot be decoded."""
        rgb = kept(self._store, frame)
        if rgb is None and frame.state != State.UNDECODABLE:
            require("server", "torch")
            with suppress(PacketError, ModelError):
                unpacked = self._chains.unpack(frame)
                model = self._models.get(
                    frame.model or self._store.models.for_sampler(unpacked.sampler, frame.node)
                )
                (rgb,) = model.reconstruct([unpacked.measurements], frame.refine)
        return rgb


def frame_images(store: Store, frames: Iterable[StoredFrame]) -> Iterator[tuple[StoredFrame, Rgb | None]]:
    """Each frame with its image, or with None if it cannot be decoded."""
    with closing(Images(store)) as source:
        for frame in frames:
            yield frame, source.get(frame)


def kept_file(store: Store, frame: StoredFrame) -> bytes | None:
    """The frame's PNG file, if it is still there and passes its checksums."""
    with suppress(OSError, SyntaxError):
        if len(data := image_path(store.data, frame).read_bytes()) == frame.image_bytes:
            Image.open(io.BytesIO(data), formats=["PNG"]).verify()
            return data
    return None


def kept(store: Store, frame: StoredFrame) -> Rgb | None:
    """The image in the frame's `kept_file`."""
    data = kept_file(store, frame)
    return None if data is None else np.array(Image.open(io.BytesIO(data), formats=["PNG"]).convert("RGB"))
