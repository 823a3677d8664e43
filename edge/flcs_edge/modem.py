"""Ways to hand a message to a radio that answers nothing: a command, or a folder that its driver empties."""

import subprocess
from pathlib import Path

from flcs_edge.probe import UndeliveredError
from flcs_shared.files import write_whole
from flcs_shared.symbols import Message

_COMMAND_TIMEOUT_S = 600  # A modem may hold a message for its duty cycle, which is 280 s at SF12.


class _Modem:
    def receive(self, timeout: float) -> None:
        """Nothing comes back."""

    def close(self) -> None:
        """Nothing is held open."""


class CommandModem(_Modem):
    """Runs a program for each message, with no shell. Exit code 0 means that it was sent."""

    def __init__(self, command: tuple[str, ...]) -> None:
        self._command = command

    def send(self, message: bytes) -> None:
        words = [word.replace("{hex}", message.hex()) for word in self._command]
        try:
            subprocess.run(words, input=message, capture_output=True, timeout=_COMMAND_TIMEOUT_S, check=True)
            return
        except subprocess.CalledProcessError as error:
            said = " ".join(error.stderr.decode(errors="replace").split())[-200:]
            cause = f"exit code {error.returncode}{said and ': '}{said}"
        except subprocess.TimeoutExpired:
            cause = f"no end after {_COMMAND_TIMEOUT_S} s"
        except OSError as error:
            cause = str(error.strerror)
        raise UndeliveredError(f"The modem command {words[0]} failed ({cause}). Frames stay in the outbox.")


class SpoolModem(_Modem):
    """Leaves a file for each message. It appears whole, and names sort in the order of sending."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def send(self, message: bytes) -> None:
        parsed = Message.from_bytes(message)
        name = f"{parsed.tag:04x}-{parsed.position:08d}-{parsed.row + 1 if parsed.span else 0:03d}.pkt"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._folder / name, message, 0o644)
        except OSError as error:
            raise UndeliveredError(
                f"Cannot write to the spool folder {self._folder} ({error.strerror}). "
                "Frames stay in the outbox."
            ) from None
