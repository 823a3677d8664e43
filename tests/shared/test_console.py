import logging
import time

import pytest

from flcs_shared import extras
from flcs_shared.errors import InputError
from flcs_shared.storage.files import claim_folder
from flcs_shared.terminal import console


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (InputError("Bad. Mend it."), 1, "Error: Bad. Mend it.\n"),
        (OSError(28, "No space left on device", "a.png"), 1, "No space left on device: a.png"),
        (InputError("Give `max_packet`.", "max_packet"), 1, "Error: Give --max-packet.\n"),
    ],
)
def test_errors_become_one_line_and_an_exit_code(capsys, error, code, message):
    def app():
        raise error

    with pytest.raises(SystemExit) as stop:
        console.run(app)
    printed = capsys.readouterr().err
    assert stop.value.code == code
    assert message in printed
    assert printed.count("\n") <= 1


def test_a_message_is_logged_again_only_after_a_reset_or_its_repeat_time(caplog, monkeypatch):
    log_once = console.LogOnce(logging.getLogger(__name__), most=2, repeat_s=60)
    for now, message in ((0, "a"), (1, "b"), (2, "a"), (3, "one too many"), (61, "a"), (61, "b")):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        log_once(message)
    log_once.reset()
    log_once("b")
    assert caplog.messages == ["a", "b", "a", "b"]


def test_a_missing_extra_gives_its_install_command():
    extras.require("usb", "json")
    with pytest.raises(extras.MissingExtraError, match=r"no_such_module.*pip install .*\[usb\]"):
        extras.require("usb", "json", "no_such_module")


def test_an_output_folder_must_be_new_or_empty(tmp_path):
    claim_folder(tmp_path / "a" / "b")
    (tmp_path / "a" / "b" / ".DS_Store").touch()
    claim_folder(tmp_path / "a" / "b")
    with pytest.raises(InputError, match="already holds files"):
        claim_folder(tmp_path / "a")
    with pytest.raises(InputError, match="is a file"):
        claim_folder(tmp_path / "a" / "b" / ".DS_Store")
