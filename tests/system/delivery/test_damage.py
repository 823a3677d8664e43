"""An outbox on a failing SD card."""

import random
import sqlite3

import pytest

from flcs_edge.outbox import state
from flcs_edge.outbox.queue import FILE, Outbox
from flcs_shared.storage.sqlite import StorageError
from flcs_shared.wire.packet import Packet
from support.wire import Card, sql


@pytest.fixture
def closed(tmp_path, card, depot):
    """An outbox file that holds frames 2 to 101, after frames 0 and 1 were delivered."""
    made = card.take(2)
    card.deliver(depot)
    made += card.take(100, size=900, key_every=10)
    card.outbox.close()
    return tmp_path / "state" / FILE, made


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def carry_on(path, depot):
    card = Card(path.parent, seed=9)
    card.deliver(depot)
    (new,) = card.take()
    card.deliver(depot)
    assert depot.packets()[-1] == new
    assert card.held == 0
    return card, Packet.from_bytes(new)


def test_a_lost_header_loses_no_frame(closed, depot):
    path, made = closed
    overwrite(path, 0, bytes(4096))
    card, new = carry_on(path, depot)
    assert depot.packets()[:-1] == made
    assert new.key
    assert card.outbox.note(state.RECOVERIES) == 1
    assert path.with_suffix(".damaged").exists()


def test_a_flipped_bit_loses_one_frame_and_is_never_sent(closed, depot):
    path, made = closed
    overwrite(path, path.read_bytes().index(made[50]) + 100, b"\xff\x00")
    carry_on(path, depot)
    assert depot.packets()[:-1] == made[:50] + made[51:]
    assert depot.status().missing == 1


def test_a_file_cut_short_keeps_the_frames_before_the_cut(closed, depot):
    path, made = closed
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    carry_on(path, depot)
    status = depot.status()
    assert status.received > 20
    assert status.received + status.missing == len(made) + 1


@pytest.mark.parametrize("content", [b"", b"not a database" * 1000])
def test_an_outbox_that_is_all_gone_starts_again_and_says_so(closed, depot, content):
    path, _ = closed
    path.write_bytes(content)
    card, new = carry_on(path, depot)
    assert new.key
    assert card.outbox.note(state.RECOVERIES) == 1


@pytest.mark.parametrize("page", [*range(1, 9), 15, 30])
@pytest.mark.parametrize("junk", ["zeros", "noise"])
def test_any_one_bad_page_stalls_nothing_and_what_it_costs_is_a_gap(closed, depot, page, junk):
    path, made = closed
    overwrite(path, page * 4096, bytes(4096) if junk == "zeros" else random.Random(page).randbytes(4096))
    carry_on(path, depot)
    stored, status = depot.packets()[:-1], depot.status()
    assert set(stored) <= set(made)
    assert len(stored) + status.missing == len(made)
    assert status.missing <= 4


def test_a_lost_root_page_costs_no_frame_and_revives_none(tmp_path, card, depot, caplog):
    made = card.take(40, size=6000)
    card.deliver(depot)
    made += card.take(10, size=6000)
    (root,) = sql(card.outbox, "SELECT rootpage FROM sqlite_master WHERE name = 'packets'")[0]
    card.outbox.close()
    overwrite(tmp_path / "state" / FILE, (root - 1) * 4096, bytes(4096))
    mended = Card(tmp_path / "state")
    mended.deliver(depot)
    assert depot.packets() == made
    assert mended.outbox.note(state.DROPPED) == 0
    assert "10 unsent frames" in caplog.text


def test_a_damaged_prediction_state_is_not_used(card):
    card.take(2)
    sql(card.outbox, "UPDATE notes SET value = x'00' WHERE name = 'encoder'")
    assert Packet.from_bytes(card.take()[0]).key
    assert card.held == 3


def test_a_newer_outbox_is_refused_and_left_alone(closed):
    path, _ = closed
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    before = path.read_bytes()
    with pytest.raises(StorageError, match="Upgrade"):
        Outbox(path.parent, "a1" * 8)
    assert path.read_bytes() == before


@pytest.mark.parametrize("page", range(1, 7))
@pytest.mark.parametrize("delivered", [0, 2])
def test_a_page_whose_last_writes_were_lost_stalls_nothing(tmp_path, card, depot, page, delivered):
    path = tmp_path / "state" / FILE
    made = card.take(2)
    if delivered:
        card.deliver(depot)
    stale = path.read_bytes()[page * 4096 :][:4096]
    made += card.take(3)
    card.outbox.close()
    overwrite(path, page * 4096, stale)
    carry_on(path, depot)
    stored = depot.packets()[:-1]
    assert set(stored) <= set(made)
    assert len(stored) + depot.status().missing == len(made)


@pytest.mark.parametrize(
    "change", ["confirmed = 4096", "next = 1", "chain = zeroblob(8)", "next = 'x'", "bytes = bytes + 1e9"]
)
def test_a_wrong_value_in_a_streams_row_loses_no_frame(closed, depot, change):
    path, made = closed
    sqlite3.connect(path, isolation_level=None).execute(f"UPDATE streams SET {change}").connection.close()
    card = Card(path.parent, seed=9)
    made += card.take()
    card.deliver(depot)
    assert depot.packets() == made
