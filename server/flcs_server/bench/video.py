"""x264, x265 and SVT-AV1 through PyAV: one thread, one key frame, and prediction from past frames only."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import numpy as np

from flcs_server.bench import yuv
from flcs_server.bench.codec import Encoded
from flcs_shared.images import Rgb, Size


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
                yield yuv.to_rgb([_pixels(plane) for plane in picture.planes], size)

    def _picture(self, frame: Rgb, index: int) -> av.VideoFrame:
        planes = yuv.to_planes(frame, subsample=self.pixel_format == "yuv420p")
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


def _pixels(plane: av.video.plane.VideoPlane) -> yuv.Plane:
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
