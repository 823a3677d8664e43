"""The real OpenCV against network cameras on loopback."""

import logging
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from flcs_edge.camera import CameraError
from flcs_edge.capture.loop import open_camera
from flcs_edge.config import load_config
from support.rtsp import rtsp_camera

cv2 = pytest.importorskip("cv2")


@pytest.fixture
def video(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "view.ts"), cv2.VideoWriter_fourcc(*"mp4v"), 25, (96, 64))
    for _ in range(400):
        writer.write(np.full((64, 96, 3), (30, 90, 200), np.uint8))
    writer.release()
    return (tmp_path / "view.ts").read_bytes()


def take(tmp_path, address):
    file = tmp_path / "node.toml"
    file.write_text(f'camera = "{address}"\nstate = "state"\n')
    file.chmod(0o600)
    return open_camera(load_config(file)).take()


def test_a_stream_gives_rgb_and_its_password_is_in_no_process_argument(tmp_path, video):
    seen = []

    def look():
        for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            seen.extend(Path("/proc", child, name).read_bytes() for name in ("cmdline", "environ"))

    with rtsp_camera(video, "admin:hunter2", look) as port:
        frame = take(tmp_path, f"rtsp://admin:hunter2@127.0.0.1:{port}/main")
    assert frame.rgb.shape == (64, 96, 3)
    assert frame.rgb[32, 48].tolist() == pytest.approx([200, 90, 30], abs=8)
    assert any(b"camera.process" in text for text in seen)
    assert not any(b"hunter2" in text for text in seen)


@pytest.mark.slow
def test_h265_that_is_joined_between_key_frames_gives_the_picture(tmp_path):
    av = pytest.importorskip("av")
    picture = av.VideoFrame.from_ndarray(np.full((64, 96, 3), (200, 90, 30), np.uint8), format="rgb24")
    settings = "keyint=60:min-keyint=60:bframes=0:open-gop=0:repeat-headers=1:pools=none:log-level=none"
    with av.open(tmp_path / "view.ts", "w") as file:
        stream = file.add_stream("libx265", 25, {"x265-params": settings}, width=96, height=64)
        packets = []
        for picture.pts in range(200):
            packets += stream.encode(picture)
        # A camera announces its parameter sets, and then sends whatever frame comes next.
        sets = bytes(packets[0]).rpartition(b"\0\0\1")[0]
        joined = av.Packet(sets + bytes(packets[5]))
        joined.stream, joined.time_base = stream, packets[5].time_base
        joined.pts = joined.dts = packets[5].pts
        file.mux([joined, *packets[6:]])
    with rtsp_camera((tmp_path / "view.ts").read_bytes(), "admin:pw") as port:
        frame = take(tmp_path, f"rtsp://admin:pw@127.0.0.1:{port}/main")
    assert frame.rgb[32, 48].tolist() == pytest.approx([200, 90, 30], abs=8)


def test_a_snapshot_address_gives_its_picture(tmp_path):
    cv2.imwrite(str(tmp_path / "snapshot.jpg"), np.full((64, 96, 3), (30, 90, 200), np.uint8))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        frame = take(tmp_path, f"http://127.0.0.1:{server.server_port}/snapshot.jpg")
        server.shutdown()
    assert frame.rgb[32, 48].tolist() == pytest.approx([200, 90, 30], abs=8)


def test_a_wrong_password_is_in_no_message_even_when_debugging(tmp_path, video, caplog, capfd):
    caplog.set_level(logging.DEBUG, "flcs_edge")
    with rtsp_camera(video, "admin:other") as port, pytest.raises(CameraError, match="password") as caught:
        take(tmp_path, f"rtsp://admin:hunter2@127.0.0.1:{port}/main")
    assert f"rtsp://127.0.0.1:{port}" in str(caught.value)
    assert "hunter2" not in str(caught.value) + caplog.text + "".join(capfd.readouterr())
