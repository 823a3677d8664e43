"""Frames as an H.264 time-lapse that phones and browsers play."""

from collections.abc import Generator, Iterable, Iterator
from datetime import datetime, tzinfo
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from flcs_server.crop import sites
from flcs_server.exports.output import Pipe, is_stream, whole, write
from flcs_server.exports.selection import Selection
from flcs_server.store import Store, StoredFrame
from flcs_server.times import ALWAYS, Span
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb, Size

MAX_FPS = 120

Frames = Iterable[tuple[StoredFrame, Rgb]]

# PyAV converts to BT.601 in the limited range. Unless told, a player guesses from the size.
_OPTIONS = {"crf": "20", "preset": "veryfast", "g": "48", "colorspace": "smpte170m", "color_range": "tv"}


def mp4(
    store: Store, node: str, span: Span = ALWAYS, *, fps: int = 24, nights: bool = False, stamp: bool = False
) -> Generator[bytes, None, None]:
    """A fragmented MP4, which needs no index at its end. `stamp` writes the site's time on each frame."""
    if not 1 <= fps <= MAX_FPS:
        raise InputError(f"A video can have 1 to {MAX_FPS} frames a second, not {fps}.")
    frames = Selection(store, node, span, nights=nights)
    return _stream(_stamped(frames, sites.get(store, node).zone) if stamp else frames, fps)


def _stamped(frames: Frames, zone: tzinfo) -> Frames:
    for frame, rgb in frames:
        image, size = Image.fromarray(rgb), max(rgb.shape[1] // 32, 8)
        text, corner = f"{datetime.fromtimestamp(frame.time, zone):%Y-%m-%d %H:%M}", (size // 2, size // 2)
        ImageDraw.Draw(image).text(corner, text, "white", font_size=size, stroke_width=2, stroke_fill="black")
        yield frame, np.asarray(image)


def write_mp4(out: Path, frames: Frames, fps: int) -> None:
    """A file gets an ordinary MP4, which more editors read."""
    if is_stream(out):
        write(out, _stream(frames, fps))
        return
    with whole(out) as partial:
        for _ in _encode(str(partial), frames, fps, "faststart"):
            pass


def _stream(frames: Frames, fps: int) -> Generator[bytes, None, None]:
    pipe = Pipe()
    for _ in _encode(pipe, frames, fps, "frag_keyframe+empty_moov+default_base_moof"):
        if piece := pipe.take():
            yield piece
    yield pipe.take()


def _encode(target: str | Pipe, frames: Frames, fps: int, flags: str) -> Iterator[None]:
    """Pauses after each frame. The first sets the size."""
    with av.open(target, "w", format="mp4", options={"movflags": flags}) as container:
        stream = container.add_stream("libx264", rate=fps, options=dict(_OPTIONS))
        size: Size | None = None
        for _, rgb in frames:
            if size is None:
                stream.width, stream.height = size = _even(rgb.shape[1]), _even(rgb.shape[0])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(_fit(rgb, size), format="rgb24")))
            yield
        if size is None:
            raise InputError("None of the frames can be shown. `flcs-server status` says why.")
        container.mux(stream.encode())


def _even(side: int) -> int:
    return side + side % 2


def _fit(rgb: Rgb, size: Size) -> Rgb:
    height, width = rgb.shape[:2]
    if (_even(width), _even(height)) == size:
        return np.pad(rgb, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    return np.asarray(ImageOps.pad(Image.fromarray(rgb), size))
