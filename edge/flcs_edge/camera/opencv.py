"""USB cameras and RTSP streams, through OpenCV: open, settle, take, close."""

import os
import sys
from typing import Any

import numpy as np

from flcs_edge.camera import CameraError
from flcs_edge.camera.request import DAYLIGHT_KELVIN, LOCK_BRIGHTNESS, Balance, Request, Shot, brightness
from flcs_shared.extras import import_failure, install_hint
from flcs_shared.images.resize import Rgb
from flcs_shared.wire.health import CameraSettings

_LARGEST = 10_000  # a driver answers with its nearest size, and its largest has the full view
_OPTIONS = "OPENCV_FFMPEG_CAPTURE_OPTIONS"


def shoot(request: Request) -> Shot:
    try:
        import cv2
    except Exception as error:  # One that was built for another numpy can raise anything.
        if not (isinstance(error, ModuleNotFoundError) and error.name == "cv2"):
            raise CameraError(import_failure("OpenCV", error)) from None
        raise CameraError(
            "For a USB or RTSP camera, OpenCV is missing: on a Pi, `deploy/install-pi.sh --usb` installs it "
            f"without breaking picamera2. Elsewhere: {install_hint('usb')}"
        ) from None

    if request.is_stream:
        # Joined between key frames, H.265 decodes to flat grey until the next, so only those are decoded.
        os.environ[_OPTIONS] = f"{os.environ.get(_OPTIONS) or 'rtsp_transport;tcp'}|avdiscard;nonkey"
        limit = round(request.timeout * 1000 / 3)
        waits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, limit, cv2.CAP_PROP_READ_TIMEOUT_MSEC, limit]
        device = cv2.VideoCapture(request.camera, cv2.CAP_FFMPEG, waits)
        remedy = "check its address, path and password, for example in VLC."
    else:
        # Debian's OpenCV would choose GStreamer, which cannot pick the nearest size or hold the balance.
        back_end = cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY
        device = cv2.VideoCapture(
            int(request.camera) if request.camera.isdigit() else request.camera, back_end
        )
        remedy = "check the cable, `v4l2-ctl --list-devices`, and that this user is in the group video."
    try:
        if not device.isOpened():
            raise CameraError(f"OpenCV cannot open it: {remedy}")
        return _take(cv2, device, request)
    finally:
        device.release()


def _take(cv2: Any, device: Any, request: Request) -> Shot:
    bgr: Rgb = np.empty((0, 0, 3), np.uint8)

    def read() -> list[float]:
        nonlocal bgr
        for _ in range(3):  # a camera that has just woken can send a broken frame or two
            good, pixels = device.read()
            if good:
                bgr = pixels
                return [float(level) + 16 for level in bgr[::8, ::8].mean(axis=(0, 1))]  # 16: night's noise
        if request.is_stream:
            raise CameraError(
                "The stream stopped before a key frame came: check the network, and set the camera to send "
                "one every few seconds."
            )
        raise CameraError(
            "OpenCV opens it and gets no frames: a ribbon camera needs picamera2, and any other may be in "
            "use by another program or short of power."
        )

    balance = None
    if request.is_stream:
        settled = bool(read())  # The camera never paused, so its exposure is steady.
    else:
        device.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter_fourcc(*"MJPG"))  # raw video is slow at full size
        device.set(cv2.CAP_PROP_FRAME_WIDTH, _LARGEST)
        device.set(cv2.CAP_PROP_FRAME_HEIGHT, _LARGEST)

        def hold(kelvin: float, locked: bool = True) -> Balance | None:
            held = device.set(cv2.CAP_PROP_AUTO_WB, 0) and device.set(cv2.CAP_PROP_WB_TEMPERATURE, kelvin)
            return Balance(request.camera, [kelvin], locked) if held else None

        if locked := request.locked_values(request.camera):
            balance = hold(locked[0])
        elif request.white_balance not in ("lock", "auto"):
            balance = hold(DAYLIGHT_KELVIN, locked=False)
        if balance is None:
            device.set(cv2.CAP_PROP_AUTO_WB, 1)
        settled = request.settle(read)
        if balance is None and (kelvin := device.get(cv2.CAP_PROP_WB_TEMPERATURE)) > 0:
            if request.white_balance == "lock" and settled and brightness(bgr) >= LOCK_BRIGHTNESS:
                balance = hold(kelvin)
                settled = request.settle(read)  # so that this frame has the colours of all later ones
            balance = balance or Balance(request.camera, [kelvin], locked=False)
    return Shot(np.ascontiguousarray(bgr[..., ::-1]), settled, CameraSettings(), balance)
