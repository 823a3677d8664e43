"""`encode --one-way`, then `decode` of what a link let through."""

import random

import pytest

from flcs_server.demo.tray import write_frames
from flcs_shared.images.files import read_frame
from support.services import run

FRAMES = 12


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    work = tmp_path_factory.mktemp("one-way")
    write_frames(work / "in", FRAMES, (96, 64))
    options = "--one-way", "--max-packet", 51, "--max-bytes", 1500, "--key-interval", 4
    assert run("edge", "encode", work / "in", "--out", work / "packets", *options).returncode == 0
    return sorted((work / "packets").iterdir())


def decode(kept, work):
    (work / "kept").mkdir(parents=True)
    for path in kept:
        (work / "kept" / path.name).write_bytes(path.read_bytes())
    result = run("server", "decode", work / "kept", "--out", work / "out", "--quick")
    return result, {path.name: read_frame(path, None) for path in sorted((work / "out").iterdir())}


@pytest.fixture(scope="module")
def whole(sent, tmp_path_factory):
    return decode(sent, tmp_path_factory.mktemp("whole"))[1]


def test_packets_and_frames_keep_their_limits(sent):
    assert max(path.stat().st_size for path in sent) == 51
    for frame in range(FRAMES):
        assert 0 < sum(path.stat().st_size for path in sent if int(path.name[:6]) == frame) <= 1500


def test_a_tenth_lost_changes_nothing(sent, whole, tmp_path):
    chance = random.Random(0)
    result, frames = decode([path for path in sent if chance.random() >= 0.1], tmp_path)
    assert result.returncode == 0 and len(frames) == FRAMES
    assert all((frames[name] == rgb).all() for name, rgb in whole.items())


def test_an_outage_is_concealed_up_to_the_next_key_frame(sent, whole, tmp_path):
    result, frames = decode([path for path in sent if not 2 <= int(path.name[:6]) <= 6], tmp_path)
    assert result.returncode == 0 and "6 of those written were lost on the link" in result.stdout
    names = list(whole)
    assert list(frames) == [*names[:2], *(f"{n:06d}_concealed.png" for n in range(2, 8)), *names[8:]]
    assert abs(frames["000007_concealed.png"].astype(int) - whole[names[1]]).max() <= 1
    assert abs(frames[names[-1]].astype(int) - whole[names[-1]]).max() <= 1


def test_too_few_packets_for_any_frame_are_an_error(sent, tmp_path):
    result, frames = decode(sent[:2], tmp_path)
    assert result.returncode == 1 and "Too few packets" in result.stderr and not frames
