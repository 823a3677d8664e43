import os
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

from flcs_edge.capture.loop import open_camera
from flcs_edge.config import Config
from flcs_shared.errors import InputError


def paint(path, red):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (96, 64), (red, 50, 10)).save(path)


def replay(source, position=None, size=None):
    return list(iter(open_camera(Config(source=source, size=size), position).take, None))


def reds(frames):
    return [int(frame.rgb[0, 0, 0]) for frame in frames]


def test_a_folder_resumes_by_name_although_files_came_and_went(tmp_path):
    for number in (1, 2, 10):
        paint(tmp_path / f"img{number}.png", number)
    frames = replay(tmp_path)
    assert reds(frames) == [1, 2, 10]
    (tmp_path / "img1.png").unlink()
    (tmp_path / "img2.png").unlink()
    paint(tmp_path / "img11.png", 11)
    rest = replay(tmp_path, frames[1].position)
    assert reds(rest) == [10, 11]
    assert replay(tmp_path, rest[-1].position) == []


def test_a_position_belongs_to_its_folder_however_that_is_spelled(tmp_path, monkeypatch):
    paint(tmp_path / "a" / "1.png", 1)
    paint(tmp_path / "b" / "1.png", 2)
    position = replay(tmp_path / "a")[0].position
    assert reds(replay(tmp_path / "b", position)) == [2]
    assert replay(tmp_path / "b" / ".." / "a", position) == []


def test_times_come_from_the_name_or_else_the_file(tmp_path):
    paint(tmp_path / "20270101T120000Z.png", 1)
    paint(tmp_path / "leaf.png", 2)
    os.utime(tmp_path / "leaf.png", (0, 1_700_000_000))
    noon = datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp()
    assert [frame.time for frame in replay(tmp_path)] == [noon, 1_700_000_000]


def test_a_half_written_last_image_is_named_and_taken_at_the_next_run(tmp_path, caplog):
    paint(tmp_path / "1.png", 1)
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:60])
    (first,) = replay(tmp_path)
    assert "2.png" in caplog.text
    paint(tmp_path / "2.png", 2)
    assert reds(replay(tmp_path, first.position)) == [2]


def test_one_image_is_a_new_frame_at_every_run(tmp_path):
    paint(tmp_path / "now.PNG", 7)
    (frame,) = replay(tmp_path / "now.PNG", size=(64, 64))
    assert frame.rgb.shape == (64, 64, 3)
    assert reds(replay(tmp_path / "now.PNG", frame.position)) == [7]


def test_a_video_is_rgb_timed_from_its_name_and_resumes(tmp_path):
    cv2 = pytest.importorskip("cv2")
    path = tmp_path / "é 20270101T120000Z.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"FFV1"), 2, (96, 64))
    for red in (100, 120, 140, 160):
        writer.write(np.full((64, 96, 3), (10, 50, red), np.uint8))
    writer.release()
    frames = replay(path)
    assert reds(frames) == [100, 120, 140, 160]
    noon = datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp()
    assert [frame.time - noon for frame in frames] == [0, 0.5, 1, 1.5]
    assert reds(replay(path, frames[1].position)) == [140, 160]
    assert replay(path, frames[-1].position) == []

    (tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(InputError, match="not an image or a video"):
        replay(tmp_path / "notes.mp4")


def test_a_video_whose_name_is_not_utf8_is_read(tmp_path):
    cv2 = pytest.importorskip("cv2")
    writer = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter_fourcc(*"FFV1"), 2, (96, 64))
    writer.write(np.full((64, 96, 3), (10, 50, 100), np.uint8))
    writer.release()
    assert reds(replay((tmp_path / "a.avi").rename(tmp_path / os.fsdecode(b"caf\xe9.avi")))) == [100]


def test_sources_with_no_frame_are_refused(tmp_path):
    with pytest.raises(InputError, match="--camera 0"):
        open_camera(Config())
    with pytest.raises(InputError, match="There is no"):
        replay(tmp_path / "absent")
    with pytest.raises(InputError, match="no images"):
        replay(tmp_path)
    (tmp_path / "1.jpg").write_text("")
    with pytest.raises(InputError, match="None of the images"):
        replay(tmp_path)
