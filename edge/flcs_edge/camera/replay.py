"""Files in place of a camera: a folder of images, one image, or a video."""

import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from flcs_edge.camera import Camera, Frame
from flcs_shared.errors import InputError
from flcs_shared.extras import require
from flcs_shared.images import files
from flcs_shared.images.resize import Size, resize
from flcs_shared.images.times import capture_time

log = logging.getLogger(__name__)


class Replay:
    live = False

    def __init__(self, frames: Iterator[Frame]) -> None:
        self._frames = frames

    def take(self) -> Frame | None:
        return next(self._frames, None)


def open_replay(source: Path, size: Size | None, position: str | None) -> Camera:
    """A folder or video goes on after `position`. One image is a new frame at every run."""
    if not source.exists():
        raise InputError(f"There is no {source}. Give --source a folder of images, an image or a video.")
    source = source.absolute()
    resumed, mark = json.loads(position) if position else (None, None)
    if resumed != _identity(source):
        mark = None
    if source.is_dir():
        return Replay(_folder(source, files.list_images(source), size, mark))
    if source.suffix.lower() in files.SUFFIXES:
        return Replay(iter([_image(source, size, None)]))
    require("usb")
    return Replay(_video(source, size, mark or 0))


def _identity(source: Path) -> str:
    return str(source.resolve())


def _position(source: Path, mark: str | int) -> str:
    return json.dumps([_identity(source), mark])


def _image(path: Path, size: Size | None, position: str | None) -> Frame:
    rgb = files.read_frame(path, size)
    taken = capture_time(path)
    return Frame(rgb, taken.timestamp() if taken else path.stat().st_mtime, position=position)


def _folder(folder: Path, paths: list[Path], size: Size | None, last: str | None) -> Iterator[Frame]:
    """The images after `last`. It is a name and not a count, so images may come and go between runs."""
    if last is not None:
        done = files.natural_key(folder / last)
        paths = [path for path in paths if files.natural_key(path) > done]
        log.info("Resuming after %s: %d images are left.", last, len(paths))
    unreadable = 0
    for path in paths:
        try:
            yield _image(path, size, _position(folder, str(path.relative_to(folder))))
        except InputError as error:
            unreadable += 1
            log.warning("Skipped an image. %s", error)
    if last is None and unreadable == len(paths):
        raise InputError(f"None of the images in {folder} can be read. The lines above say why.")
    if unreadable:
        log.warning("%d of %d images could not be read. The lines above say why.", unreadable, len(paths))


def _video(path: Path, size: Size | None, done: int) -> Iterator[Frame]:
    """Times count from the one in the file's name. Without one, a frame has the time at which it is read."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    import cv2

    start = capture_time(path)
    count = 0
    with path.open("rb") as file:  # names the cause if it is the permissions
        # OpenCV crashes on a name that is not UTF-8, and such a name is never printable.
        name = str(path) if str(path).isprintable() else f"/dev/fd/{file.fileno()}"
        video = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
    try:
        while video.grab():  # seeking is not exact in every container, so resuming decodes from the start
            count += 1
            if count <= done:
                continue
            good, bgr = video.retrieve()
            if not good:
                log.warning("Skipped frame %d of %s, which is damaged.", count, path)
                continue
            taken = start.timestamp() + video.get(cv2.CAP_PROP_POS_MSEC) / 1000 if start else time.time()
            rgb = resize(bgr[..., ::-1].astype("uint8", order="C"), size)
            yield Frame(rgb, taken, position=_position(path, count))
        listed = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    finally:
        video.release()
    if count == 0:
        raise InputError(f"{path} is not an image or a video that can be read. Convert it to MP4 or JPEG.")
    if count < listed - 1:
        log.warning("%s gave %d of the %d frames that it lists. It may be cut short.", path, count, listed)
