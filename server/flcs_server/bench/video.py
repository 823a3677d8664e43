"""x264, x265 and SVT-AV1 through PyAV: one thread, one key frame, and prediction from past frames only.

Colours are converted to full-range BT.601 in floating point. A coarser conversion would cost these codecs
quality.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias, cast

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from flcs_model.metrics import LUMA
from flcs_server.bench.codec import Encoded
from flcs_shared.images.resize import Rgb, Size

Plane: TypeAlias = NDArray[np.uint8]

_RED, _, _BLUE = np.eye(3)
_MATRIX = np.stack([LUMA, (_BLUE - LUMA) / (2 - 2 * LUMA[2]), (_RED - LUMA) / (2 - 2 * LUMA[0])])
_OFFSET = np.array([0.0, 128.0, 128.0])
_TO_YUV = np.column_stack([_MATRIX, _OFFSET])
_TO_RGB = np.column_stack([np.linalg.inv(_MATRIX), -np.linalg.inv(_MATRIX) @ _OFFSET])


@dataclass(frozen=True)
class Video:
    name: str
    encoder: str
    decoder: str
    knob: str  # the option that takes the setting
    settings: range
    options: Mapping[str, str]
    pixel_format: str = "yuv420p"

    def encode(self, frames: Sequence[Rgb], setting: int) -> Encoded:
        """The bare bitstream with its parameter sets, in no container. Colour conversion is not timed."""
        os.environ.setdefault("SVT_LOG", "1")  # errors only
        pictures = [self._picture(frame, index) for index, frame in enumerate(frames)]
        context = cast(av.VideoCodecContext, av.CodecContext.create(self.encoder, "w"))
        context.width, context.height = pictures[0].width, pictures[0].height
        context.pix_fmt = self.pixel_format
        context.time_base, context.framerate = Fraction(1, 25), Fraction(25)
        context.thread_count = 1
        context.options = {**self.options, self.knob: str(setting)}
        with _same_scheduling():
            context.open()
        start = time.process_time()
        packets = [bytes(packet) for picture in (*pictures, None) for packet in context.encode(picture)]
        return Encoded(packets, time.process_time() - start)

    def decode(self, packets: Sequence[bytes], size: Size) -> Iterator[Rgb]:
        context = cast(av.VideoCodecContext, av.CodecContext.create(self.decoder, "r"))
        context.thread_count = 1
        for packet in (*map(av.Packet, packets), None):
            for picture in context.decode(packet):
                yield to_rgb([_pixels(plane) for plane in picture.planes], size)

    def _picture(self, frame: Rgb, index: int) -> av.VideoFrame:
        planes = to_planes(frame, subsample=self.pixel_format == "yuv420p")
        picture = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], self.pixel_format)
        for target, plane in zip(picture.planes, planes, strict=True):
            _pixels(target)[:] = plane
        picture.pts = index
        return picture


@contextmanager
def _same_scheduling() -> Iterator[None]:
    """Run as root on Linux, SVT-AV1 makes its caller and its own threads real-time, starving other work."""
    if sys.platform != "linux":
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        for thread in (int(task.name) for task in Path("/proc/self/task").iterdir()):
            with suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) in (os.SCHED_FIFO, os.SCHED_RR):
                    os.sched_setscheduler(thread, policy, priority)


def _pixels(plane: av.video.plane.VideoPlane) -> Plane:
    rows = np.frombuffer(memoryview(plane), np.uint8).reshape(-1, plane.line_size)
    return rows[: plane.height, : plane.width]


_QP = range(51, 0, -1)
_MEDIUM = {"preset": "medium", "tune": "psnr"}
_X264 = {**_MEDIUM, "x264-params": "bframes=0:keyint=infinite:scenecut=0:threads=1"}
# info=0 leaves out 2 KB of text about the encoder's options.
_X265 = {
    **_MEDIUM,
    "x265-params": "bframes=0:keyint=-1:scenecut=0:pools=none:frame-threads=1:info=0:log-level=error",
}
_SVT = {"preset": "8", "svtav1-params": "pred-struct=1:tune=1:keyint=100000:lp=1"}

VIDEO_CODECS = {
    codec.name: codec
    for codec in (
        Video("x264", "libx264", "h264", "qp", _QP, _X264),
        Video("x265", "libx265", "hevc", "qp", _QP, _X265),
        Video("x265-444", "libx265", "hevc", "qp", _QP, _X265, "yuv444p"),
        Video("svt-av1", "libsvtav1", "libdav1d", "crf", range(63, 0, -1), _SVT),
    )
}


def to_planes(rgb: Rgb, *, subsample: bool) -> list[Plane]:
    """Y, Cb and Cr, padded to even sides. Subsampled chroma is the mean of 2x2 pixels."""
    even = np.pad(rgb, ((0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)), mode="edge")
    luma, *chroma = cv2.split(cv2.transform(even.astype(np.float32), _TO_YUV))
    if subsample:
        chroma = [cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in chroma]
    return [_round(plane) for plane in (luma, *chroma)]


def to_rgb(planes: Sequence[Plane], size: Size) -> Rgb:
    """The inverse of `to_planes`, with cubic chroma upsampling."""
    height, width = planes[0].shape
    full = [cv2.resize(p.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC) for p in planes]
    return _round(cv2.transform(cv2.merge(full), _TO_RGB)[: size[1], : size[0]])


def _round(values: cv2.typing.MatLike) -> NDArray[np.uint8]:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)
