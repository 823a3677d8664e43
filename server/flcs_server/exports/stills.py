"""Frames as files: as the server keeps them, or named for PhenoCam or PlantCV with the time in EXIF."""

import io
import zipfile
from collections.abc import Generator, Iterable, Iterator
from datetime import datetime, timezone
from enum import StrEnum
from pathlib import Path

from PIL import ExifTags, Image

from flcs_server.crop import previews, sites, traits
from flcs_server.exports import SOFTWARE
from flcs_server.exports.output import Pipe
from flcs_server.exports.selection import LeftOut, Selection
from flcs_server.reconstruct.images import frame_files, image_name
from flcs_server.store import Store, StoredFrame
from flcs_server.times import ALWAYS, Span, file_stamp
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.files import filling, replacing
from flcs_shared.terminal.console import progress

File = tuple[str, bytes]
"""A relative path and its contents."""


class Layout(StrEnum):
    FRAMES = "frames"
    """PNG files as the server keeps and names them, nights included."""
    PHENOCAM = "phenocam"
    PLANTCV = "plantcv"


class Stills:
    """A node's frames as files. `frames` counts those given so far, and those that are left out."""

    def __init__(self, store: Store, node: str, span: Span, layout: Layout, nights: bool) -> None:
        self.frames = Selection(store, node, span, nights=nights)
        if layout is Layout.FRAMES:
            self._files = self._as_kept(store, store.frames.between(node, since=span.since, until=span.until))
        else:
            self._files = self._for_tools(sites.get(store, node).zone, layout)

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[File]:
        return self._files

    def _as_kept(self, store: Store, frames: Iterable[StoredFrame]) -> Iterator[File]:
        for frame, data in frame_files(store, frames):
            if data:
                self.frames.given += 1
                yield image_name(frame), data
            else:
                self.frames.fail(frame)

    def _for_tools(self, zone: timezone, layout: Layout) -> Iterator[File]:
        """Neither naming has room for a counter, so a frame whose second is taken is named for the next."""
        second = -1
        for frame, rgb in self.frames:
            second, exif = max(frame.time, second + 1), _exif(frame, rgb, zone)
            if layout is Layout.PHENOCAM:
                local = datetime.fromtimestamp(second, zone)
                name = f"{frame.node}/{local:%Y/%m}/{frame.node}_{local:%Y_%m_%d_%H%M%S}.jpg"
                yield name, previews.to_jpeg(rgb, 95, subsampling=0, exif=exif)
            else:
                yield f"{frame.node.replace('_', '-')}_{file_stamp(second)}.png", to_png(rgb, exif)


def export(
    store: Store,
    node: str,
    out: Path,
    span: Span = ALWAYS,
    layout: Layout = Layout.FRAMES,
    nights: bool = True,
) -> tuple[int, LeftOut]:
    """Write the files in a new or empty folder. Returns how many there are, and what they leave out."""
    stills = Stills(store, node, span, layout, nights)
    with filling(out):
        for name, data in progress(stills, "Writing"):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(out / name) as partial:
                partial.write_bytes(data)
    return stills.frames.given, stills.frames.left_out


def zipped(
    store: Store, node: str, span: Span = ALWAYS, *, layout: Layout = Layout.PHENOCAM, nights: bool = True
) -> Generator[bytes, None, None]:
    return _zip(Stills(store, node, span, Layout(layout), nights))


def to_png(rgb: Rgb, exif: bytes = b"") -> bytes:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()


def _zip(pictures: Stills) -> Generator[bytes, None, None]:
    pipe = Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, data in pictures:
            archive.writestr(name, data)
            yield pipe.take()
        if (left_out := pictures.frames.left_out).lacking:
            archive.writestr("LEFT-OUT.txt", f"{left_out}\n")
    yield pipe.take()


def _exif(frame: StoredFrame, rgb: Rgb, zone: timezone) -> bytes:
    local, exif = datetime.fromtimestamp(frame.time, zone), Image.Exif()
    exif[ExifTags.Base.DateTime] = stamp = f"{local:%Y:%m:%d %H:%M:%S}"
    exif[ExifTags.Base.Software] = f"{SOFTWARE}, model {frame.model}" if frame.model else SOFTWARE
    exif[ExifTags.Base.ImageDescription] = f"{frame.node}, {traits.light(rgb).name.lower()}"
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.DateTimeOriginal: stamp,
        ExifTags.Base.OffsetTimeOriginal: local.isoformat()[-6:],
    }
    return exif.tobytes()
