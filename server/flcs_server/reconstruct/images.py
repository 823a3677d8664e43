"""A stored frame's image: from the cache of PNG files under `frames`, or else made again from its packets."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from flcs_server.reconstruct.chains import Chains, Packets
from flcs_server.reconstruct.pipeline import Pipeline, open_pool
from flcs_server.reconstruct.runner import Finish, Made
from flcs_server.store import State, Store, StoredFrame, folder
from flcs_server.times import file_stamp
from flcs_shared.errors import FlcsError, ModelError, PacketError
from flcs_shared.extras import require
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.files import replacing
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.console import LogOnce

log = logging.getLogger(__name__)

T = TypeVar("T")


def image_name(frame: StoredFrame) -> str:
    """Sorts by time. The hash keeps apart frames that share a time and a number."""
    return f"{frame.node}_{file_stamp(frame.time)}_{frame.sequence:06d}-{frame.chain[:4].hex()}.png"


def image_path(data: Path, frame: StoredFrame) -> Path:
    """Where the frame's image is, if it is still kept."""
    day = f"{datetime.fromtimestamp(frame.time, UTC):%Y-%m-%d}"
    return data / "frames" / frame.node / day / image_name(frame)


def encode_png(rgb: Rgb) -> bytes:
    """OpenCV tries only one of PNG's filters, so it takes 0.6 of Pillow's time, for 4% more bytes."""
    import cv2

    return cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes()


def png_of(made: Made) -> bytes:
    """A `runner.Finish`."""
    assert made.rgb is not None
    return encode_png(made.rgb)


class ImageCache:
    def __init__(self, store: Store, cap: int = folder.IMAGE_CAP) -> None:
        self._store = store
        self.cap = cap
        self._warn = LogOnce(log, most=1)

    def save(self, frame: StoredFrame, png: bytes) -> int:
        """Write the image if there is room. Returns its size, or 0."""
        if not self.cap:
            return 0
        path, cause = image_path(self._store.data, frame), "the disk is nearly full"
        try:
            if folder.room_for_images(self._store.data) >= len(png) or self.trim(needed=len(png)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(png)
                self._warn.reset()
                return len(png)
        except OSError as error:
            cause = error.strerror or str(error)
        self._warn(f"New images are not kept ({cause}). `flcs-server frames` makes them on demand.")
        return 0

    def trim(self, needed: int = 0) -> bool:
        """Delete the oldest images past the cap or the disk's room. Returns whether `needed` bytes fit."""
        over_cap = self._store.nodes.image_bytes() - self.cap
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
    """One image at a time. One that is no longer kept is made again in the way that it was last made.

    That is cheap for frames asked for in order, and otherwise unpacks everything since the last key frame.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._chains = Chains(store)

    def close(self) -> None:
        self._chains.close()

    def get(self, frame: StoredFrame) -> Rgb | None:
        """None if the frame cannot be decoded."""
        rgb = kept(self._store, frame)
        if rgb is None and frame.state != State.UNDECODABLE:
            require("server", "torch")
            with suppress(PacketError, ModelError):
                rgb = self._chains.make(frame, self._chains.packets.as_made(frame), attrgetter("rgb"))
        return rgb


def frame_images(store: Store, frames: Iterable[StoredFrame]) -> Iterator[tuple[StoredFrame, Rgb | None]]:
    """Each frame with its image, or with None if it cannot be decoded. Many deleted ones use every core."""
    return _kept_or_made(store, frames, kept, attrgetter("rgb"))


def frame_files(store: Store, frames: Iterable[StoredFrame]) -> Iterator[tuple[StoredFrame, bytes | None]]:
    """The same as PNG files. A sound one is copied, which is much quicker than decoding it."""
    return _kept_or_made(store, frames, kept_file, png_of)


def _kept_or_made(
    store: Store,
    frames: Iterable[StoredFrame],
    read: Callable[[Store, StoredFrame], T | None],
    finish: Finish,
) -> Iterator[tuple[StoredFrame, T | None]]:
    packets, pipeline = Packets(store), None
    found = ((frame, read(store, frame)) for frame in frames)
    with ExitStack() as stack:
        for gone, group in groupby(
            found, lambda pair: pair[1] is None and pair[0].state != State.UNDECODABLE
        ):
            if not gone:
                yield from group
                continue
            require("server", "torch")
            pipeline = pipeline or stack.enter_context(closing(Pipeline(packets, open_pool())))
            wanted = packets.wanted((frame for frame, _ in group), packets.as_made)
            for frame, result in pipeline.results(pipeline.orders(wanted, lambda _: finish)):
                yield frame, None if isinstance(result, FlcsError) else result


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
