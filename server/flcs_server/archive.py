"""A node's stored frames as images, whether or not their files are still kept."""

import io
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from PIL import Image

from flcs_server.reconstruct.chains import Chains
from flcs_server.reconstruct.gallery import image_name, image_path
from flcs_server.reconstruct.models import Models
from flcs_server.store import State, Store, StoredFrame
from flcs_shared.console import progress
from flcs_shared.errors import InputError, ModelError, PacketError
from flcs_shared.extras import require
from flcs_shared.images import Rgb, read_image, write_png
from flcs_shared.outputs import filling
from flcs_shared.packet import MAX_TIME


class Images:
    """An image that is no longer kept is made again with the model and refinement that first made it.

    That is cheap for frames asked for in order, and otherwise unpacks everything since the last key frame.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._models = Models(store)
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
                model = self._models.get(frame.model or self._store.model_for(unpacked.sampler, frame.node))
                (rgb,) = model.reconstruct([unpacked.measurements], frame.refine)
        return rgb


def images(store: Store, frames: Iterable[StoredFrame]) -> Iterator[tuple[StoredFrame, Rgb | None]]:
    """Each frame with its image, or with None if it cannot be decoded."""
    with closing(Images(store)) as source:
        for frame in frames:
            yield frame, source.get(frame)


def export(
    store: Store, node: str, out: Path, *, since: float = 0, until: float = MAX_TIME + 1
) -> tuple[int, int]:
    """Write a node's frames to `out` as PNG files. Returns the numbers written and not written."""
    ids = [frame.id for frame in store.frames(node, since=since, until=until)]
    if not ids:
        raise InputError(f"{node} has no frames in that span of time. Check --since and --until.")
    written = 0
    with filling(out), closing(Images(store)) as source:
        for row in progress(ids, "Writing"):
            (frame,) = store.select("f.id = ?", row)
            if data := _kept_file(store, frame):
                (out / image_name(frame)).write_bytes(data)
            elif (rgb := source.get(frame)) is not None:
                write_png(out / image_name(frame), rgb)
            else:
                continue
            written += 1
    return written, len(ids) - written


def _kept_file(store: Store, frame: StoredFrame) -> bytes | None:
    """The frame's PNG file, if it is still there and passes its checksums."""
    with suppress(OSError, SyntaxError):
        if len(data := image_path(store.data, frame).read_bytes()) == frame.image_bytes:
            Image.open(io.BytesIO(data), formats=["PNG"]).verify()
            return data
    return None


def kept(store: Store, frame: StoredFrame) -> Rgb | None:
    """The frame's image, if its file is still there."""
    path = image_path(store.data, frame)
    with suppress(OSError, InputError):
        if frame.image_bytes and path.stat().st_size == frame.image_bytes:
            return read_image(path)
    return None
