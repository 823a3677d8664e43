import os
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from flcs_edge.capture.loop import open_camera
from flcs_edge.config import Config
from flcs_edge.outbox import state
from flcs_edge.outbox.queue import Outbox
from flcs_shared.errors import InputError
from flcs_shared.images.timelapse import Shot


def paint(path, red):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (96, 64), (red, 50, 10)).save(path)


@pytest.fixture
def ledger(tmp_path_factory):
    with closing(Outbox(tmp_path_factory.mktemp("state"), "00" * 8)) as outbox:
        yield outbox


def replay(source, ledger=None, most=None, **settings):
    camera, frames = open_camera(Config(source=source, **settings), ledger), []
    for frame in islice(iter(camera.take, None), most):
        frames.append(frame)
        if ledger is not None:
            ledger.save(*state.take(frame.picture, frame.file))
    return frames


def reds(frames):
    return [int(frame.rgb[0, 0, 0]) for frame in frames]


def test_a_folder_resumes_although_files_came_and_went(ledger, tmp_path):
    for number in (1, 2, 10):
        paint(tmp_path / f"img{number}.png", number)
    assert reds(replay(tmp_path, ledger, 2)) == [1, 2]
    (tmp_path / "img1.png").unlink()
    (tmp_path / "img2.png").unlink()
    paint(tmp_path / "img11.png", 11)
    assert reds(replay(tmp_path, ledger)) == [10, 11]
    assert replay(tmp_path, ledger) == []


def test_a_file_that_comes_or_is_replaced_during_a_run_is_taken(tmp_path):
    paint(tmp_path / "5.png", 5)
    camera = open_camera(Config(source=tmp_path))
    assert reds([camera.take()]) == [5]
    paint(tmp_path / "1.png", 1)
    paint(tmp_path / "5.png", 6)
    assert reds(iter(camera.take, None)) == [1, 6]


def test_a_file_that_was_taken_is_not_opened_again_even_after_one_renaming(ledger, tmp_path, monkeypatch):
    paint(tmp_path / "a" / "1.png", 1)
    replay(tmp_path / "a", ledger)
    assert replay((tmp_path / "a").rename(tmp_path / "b"), ledger) == []
    monkeypatch.setattr(Shot, "identity", None)
    assert replay(tmp_path / "b" / ".." / "b", ledger) == []


def test_a_thumbnail_is_not_taken_at_the_next_run_either(ledger, tmp_path):
    paint(tmp_path / "20270101T120000Z-small.png", 1)
    Image.new("RGB", (192, 128), (1, 50, 10)).save(tmp_path / "20270101T120000Z.png")
    assert [frame.rgb.shape for frame in replay(tmp_path, ledger)] == [(128, 192, 3)]
    assert replay(tmp_path, ledger) == []


def test_times_come_from_the_name_or_else_the_file(tmp_path):
    paint(tmp_path / "20270101T120000Z.png", 1)
    paint(tmp_path / "leaf.png", 2)
    os.utime(tmp_path / "leaf.png", (0, 1_700_000_000))
    noon = datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp()
    assert [frame.time for frame in replay(tmp_path)] == [noon, 1_700_000_000]


def test_a_half_written_last_image_is_named_and_taken_at_the_next_run(ledger, tmp_path, caplog):
    paint(tmp_path / "1.png", 1)
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:60])
    assert reds(replay(tmp_path, ledger)) == [1]
    assert "2.png" in caplog.text
    paint(tmp_path / "2.png", 2)
    assert reds(replay(tmp_path, ledger)) == [2]


def test_one_image_is_a_new_frame_at_every_run(ledger, tmp_path):
    paint(tmp_path / "now.PNG", 7)
    (frame,) = replay(tmp_path / "now.PNG", ledger, size=(192, 192))
    assert frame.rgb.shape == (128, 192, 3)
    assert reds(replay(tmp_path / "now.PNG", ledger)) == [7]


def test_a_video_is_rgb_timed_from_its_name_and_resumes(ledger, tmp_path):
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
    assert [frame.time - noon for frame in replay(path, taken_every=12)] == [0, 12, 24, 36]
    replay(path, ledger, 2)
    assert reds(replay(path, ledger)) == [140, 160]
    assert replay(path.rename(tmp_path / "bed 20270101T120000Z.avi"), ledger) == []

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
