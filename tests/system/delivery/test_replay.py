"""Folders replayed one after another from one state folder, with the real capture loop and store."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from flcs_edge.capture import loop
from flcs_edge.config import Config
from flcs_server.demo import tray
from flcs_shared.errors import InputError
from flcs_shared.images.files import write_png
from flcs_shared.wire.packet import Packet
from support.wire import Depot, Wire


@pytest.fixture
def folders(tmp_path):
    return [tray.write_frames(tmp_path / name, 3, (64, 64))[0].parent for name in "ab"]


@pytest.fixture
def replay(tmp_path):
    def run(source, data="data", **settings):
        config = replace(Config(state=tmp_path / "state", node="cam", interval=0), source=source, **settings)
        loop.capture(config, connect=lambda: Wire(Depot(tmp_path / data), config.node))
        return Depot(tmp_path / data)

    return run


def test_a_folder_is_not_sent_twice_because_another_came_between(replay, folders):
    first, second = folders
    replay(first, once=True)
    replay(second)
    assert replay(first).status().received == 6


def test_a_second_folder_does_not_lean_on_frames_that_another_server_has(replay, folders):
    replay(folders[0])
    fresh = replay(folders[1], data="fresh")
    assert Packet.from_bytes(fresh.packets()[0]).key
    assert (fresh.status().received, fresh.status().missing) == (3, 0)


@pytest.mark.parametrize("once", [False, True])
def test_a_finished_folder_says_how_to_send_it_again(replay, folders, caplog, once):
    replay(folders[0])
    assert replay(folders[0], quality=90, once=once).status().received == 3
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "another --state" in warning.getMessage()


def test_a_new_size_or_quality_goes_on_from_the_next_image(replay, folders):
    replay(folders[0], once=True)
    replay(folders[0], once=True, quality=90)
    depot = replay(folders[0], size=(96, 64))
    assert [Packet.from_bytes(data).key for data in depot.packets()] == [True, False, True]


def test_a_thumbnail_is_named_and_does_not_end_the_replay(replay, folders, caplog):
    write_png(folders[0] / "0-icon.png", np.full((16, 16, 3), 200, np.uint8))
    assert replay(folders[0]).status().received == 3
    assert "0-icon.png" in caplog.text


def test_a_folder_of_only_thumbnails_is_an_error_and_can_be_sent_at_a_size(replay, tmp_path):
    (tmp_path / "icons").mkdir()
    write_png(tmp_path / "icons" / "1.png", np.full((16, 16, 3), 200, np.uint8))
    with pytest.raises(InputError, match="`size`"):
        replay(tmp_path / "icons")
    assert replay(tmp_path / "icons", size=(64, 64)).status().received == 1
