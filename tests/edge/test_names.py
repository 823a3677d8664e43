"""The name of a node that is given none."""

import shutil
from pathlib import Path

import pytest

from flcs_edge.capture.loop import capture
from flcs_edge.config import load_config
from flcs_edge.identity import hardware_id
from flcs_server.demo import tray


def name(state, **options):
    return load_config(state=state, **options).node


def replay(state, source):
    """The name under which a frame is taken."""
    (spool := state.with_suffix(".spool")).mkdir(exist_ok=True)
    config = load_config(state=state, source=source, spool=spool, once=True)
    capture(config)
    return config.node


def test_each_camera_and_source_of_a_machine_is_a_node_whatever_its_state_folder(tmp_path):
    inputs = [{"camera": camera} for camera in ("0", "1", "rtsp://127.0.0.1/1", "rtsp://127.0.0.1/2")]
    inputs += [{"source": tmp_path / folder} for folder in ("north", "south")]
    names = [name(tmp_path / "a", **options) for options in inputs]
    assert len(set(names)) == len(inputs)
    assert [name(tmp_path / "b", **options) for options in inputs] == names


def test_a_new_password_is_no_new_camera(tmp_path):
    (file := tmp_path / "node.toml").write_text('camera = "rtsp://admin:secret@127.0.0.1/1"')
    file.chmod(0o600)
    assert load_config(file, state=tmp_path).node == name(tmp_path, camera="rtsp://127.0.0.1/1")


@pytest.mark.slow
def test_a_replay_keeps_its_name_when_its_folder_is_renamed_but_not_on_a_cloned_card(tmp_path, monkeypatch):
    state, source = tmp_path / "state", tmp_path / "frames"
    tray.write_frames(source, 2, (64, 64))
    first = replay(state, source)
    assert name(tmp_path / "new", source=source) == first
    assert replay(state, source.rename(tmp_path / "renamed")) == first
    monkeypatch.setenv("FLCS_HARDWARE_ID", "another board")
    assert name(state, source=source) != first


@pytest.mark.slow
def test_a_released_node_keeps_its_name_and_a_second_camera_does_not_take_it(tmp_path):
    state = shutil.copytree(Path(__file__).parents[1] / "golden" / "1" / "state", tmp_path / "state")
    tray.write_frames(tmp_path / "frames", 1, (64, 64))
    released = f"node-{hardware_id()[:8]}"
    assert replay(state, tmp_path / "frames") == name(state, camera="1") == released
    assert name(tmp_path / "second", camera="0") != released
