"""Frames as files that PhenoCam's and PlantCV's tools find by name, with the capture time in EXIF."""

import io
import zipfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from datetime import datetime, timezone
from enum import StrEnum
from pathlib import Path

from PIL import ExifTags, Image

from flcs_server import SOFTWARE
from flcs_server.crop import previews, sites, traits
from flcs_server.exports.output import Pipe, whole
from flcs_server.exports.selection import Selection
from flcs_server.reconstruct.images import Images, image_name, kept_file
from flcs_server.store import Store, StoredFrame
from flcs_server.times import ALWAYS, Span, file_stamp
from flcs_shared.errors import InputError
from flcs_shared.images.files import write_png
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.files import filling
from flcs_shared.terminal.console import progress
from flcs_shared.wire.packet import MAX_TIME

File = tuple[str, bytes]
"""A relative path and its contents."""


class Layout(StrEnum):
    PHENOCAM = "phenocam"
    PLANTCV = "plantcv"


def files(frames: Iterable[tuple[StoredFrame, Rgb]], site: sites.Site, layout: Layout) -> Iterator[File]:
    """Neither naming has room for a counter, so a frame whose second is taken is named for the next."""
    zone, second = site.zone, -1
    for frame, rgb in frames:
        second, exif = max(frame.time, second + 1), _exif(frame, rgb, zone)
        if layout is Layout.PHENOCAM:
            local = datetime.fromtimestamp(second, zone)
            name = f"{frame.node}/{local:%Y/%m}/{frame.node}_{local:%Y_%m_%d_%H%M%S}.jpg"
            yield name, previews.to_jpeg(rgb, 95, subsampling=0, exif=exif)
        else:
            file = io.BytesIO()
            Image.fromarray(rgb).save(file, "PNG", compress_level=1, exif=exif)
            stamp = file_stamp(second)
            yield f"{frame.node.replace('_', '-')}_{stamp}.png", file.getvalue()


def write_folder(out: Path, pictures: Iterable[File]) -> None:
    for name, data in pictures:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with whole(out / name) as partial:
            partial.write_bytes(data)


def zipped(
    store: Store, node: str, span: Span = ALWAYS, *, layout: Layout = Layout.PHENOCAM, nights: bool = True
) -> Generator[bytes, None, None]:
    return _zip(files(Selection(store, node, span, nights=nights), sites.get(store, node), Layout(layout)))


def _zip(pictures: Iterable[File]) -> Generator[bytes, None, None]:
    pipe = Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, data in pictures:
            archive.writestr(name, data)
            yield pipe.take()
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


def export(
    store: Store, node: str, out: Path, *, since: float = 0, until: float = MAX_TIME + 1
) -> tuple[int, int]:
    """Write a node's frames to `out` as PNG files. Returns the numbers written and not written."""
    ids = [frame.id for frame in store.frames.between(node, since=since, until=until)]
    if not ids:
        raise InputError(f"{node} has no frames in that span of time. Check --since and --until.")
    written = 0
    with filling(out), closing(Images(store)) as source:
        for row in progress(ids, "Writing"):
            (frame,) = store.frames.select("f.id = ?", row)
            if data := kept_file(store, frame):
                (out / image_name(frame)).write_bytes(data)
            elif (rgb := source.get(frame)) is not None:
                write_png(out / image_name(frame), rgb)
            else:
                continue
            written += 1
    return written, len(ids) - written
