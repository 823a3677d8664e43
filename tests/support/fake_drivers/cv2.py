"""A stand-in for OpenCV's V4L2 capture, so that no test opens a real device.

It gives B, G, R, starts at a cropped 640x480 and with badly exposed frames, and opens a ribbon camera's
device without ever getting a frame from it. Like Debian's build, it prefers GStreamer unless it is told
otherwise, and that back end has no white balance controls and stops at a size that the camera lacks. Its
stream is H.265 that was joined between key frames, which that build shows as grey until the next.
"""

import os

from fake_setup import SETUP, exposure, misbehave, note, picture

if SETUP.get("no_opencv"):
    raise ModuleNotFoundError("No module named 'cv2'", name="cv2")
if SETUP.get("fault") == "opencv":
    raise ImportError("numpy.core.multiarray failed to import")

CAP_ANY, CAP_V4L2, CAP_FFMPEG = 0, 200, 1900
CAP_PROP_OPEN_TIMEOUT_MSEC, CAP_PROP_READ_TIMEOUT_MSEC = 53, 54
CAP_PROP_FRAME_WIDTH, CAP_PROP_FRAME_HEIGHT, CAP_PROP_FOURCC = 3, 4, 6
CAP_PROP_AUTO_WB, CAP_PROP_WB_TEMPERATURE = 44, 45


def VideoWriter_fourcc(*letters):
    return int.from_bytes("".join(letters).encode(), "little")


class VideoCapture:
    def __init__(self, index, back_end=CAP_ANY, parameters=()):
        self._gstreamer = back_end != CAP_V4L2
        self._settings = {CAP_PROP_FRAME_WIDTH: 640, CAP_PROP_AUTO_WB: 1}
        self._frame = 0
        note("open")

    def isOpened(self):
        return any(map(SETUP.get, ("usb", "ribbon", "ribbon_device", "stream")))

    def set(self, name, value):
        if name in (CAP_PROP_AUTO_WB, CAP_PROP_WB_TEMPERATURE) and (
            self._gstreamer or SETUP.get("kelvin") == -1
        ):
            return False
        if name == CAP_PROP_WB_TEMPERATURE and self._settings[CAP_PROP_AUTO_WB]:
            return False
        self._settings[name] = value
        return True

    def get(self, name):
        assert name == CAP_PROP_WB_TEMPERATURE
        return SETUP.get("kelvin", 5500) if self._settings[CAP_PROP_AUTO_WB] else self._settings[name]

    def read(self):
        if SETUP.get("stream"):
            bgr = picture((640, 360), (0, 1), (1, 1, 1))[..., ::-1]
            keys_only = "avdiscard;nonkey" in os.environ.get("OPENCV_FFMPEG_CAPTURE_OPTIONS", "").split("|")
            return True, bgr if keys_only else bgr * 0 + 130
        if not SETUP.get("usb") or (self._gstreamer and self._settings[CAP_PROP_FRAME_WIDTH] > 1280):
            return False, None
        misbehave()
        self._frame += 1
        level, warmth = exposure(self._frame), abs(self.get(CAP_PROP_WB_TEMPERATURE)) / 5500
        wide = self._settings[CAP_PROP_FRAME_WIDTH] >= 1280
        size, view = ((1280, 720), (0, 1)) if wide else ((640, 480), (0.125, 0.875))
        return True, picture(size, view, (level * warmth, level, level))[..., ::-1]

    def release(self):
        note("close")
