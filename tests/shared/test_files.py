"""Files that two runs write at once, and settings files that would take a parser's memory."""

import tracemalloc

import pytest

from flcs_shared.errors import InputError
from flcs_shared.settings import read_settings
from flcs_shared.storage import files


@pytest.mark.parametrize("name", ["traits.csv", "n" * 255])
def test_of_two_writers_to_one_file_the_last_leaves_its_whole_file(tmp_path, name):
    out = tmp_path / name
    with files.replacing(out) as first, first.open("wb", buffering=0) as slow:
        slow.write(b"the first ")
        with files.replacing(out) as second:
            second.write_bytes(b"second")
        slow.write(b"export")
        assert out.read_bytes() == b"second"
    assert out.read_bytes() == b"the first export"
    assert list(tmp_path.iterdir()) == [out]


def test_of_two_runs_that_both_find_a_folder_empty_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "claim_folder", lambda _: None)
    with files.filling(tmp_path):
        with pytest.raises(InputError, match="already holds"), files.filling(tmp_path):
            pass
        assert (tmp_path / files.UNFINISHED).exists()


@pytest.mark.parametrize(
    "text",
    [
        "a." * 30_000 + "a = 1",
        "[" + '"a" . ' * 10_000 + "a]",
        "key = {" + "a." * 30_000 + "a = 1}",
        "".join(f"k{n}." + "a." * 99 + "a = 1\n" for n in range(300)),
        "key = 0x" + "f" * 60_000,
        "key = [[0o" + "7" * 60_000 + "]]",
    ],
    ids=["key", "header", "inline", "many", "hex", "octal"],
)
@pytest.mark.slow
def test_an_outsize_key_or_number_is_refused_in_little_memory(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"dots|too long|section"):
            read_settings(tmp_path / "a.toml", ["key"])
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()
