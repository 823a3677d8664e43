"""Browsers that are signed in. Each has an empty file, so that signing out ends every copy of its cookie."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from flcs_server.web.password import Record
from flcs_shared.errors import FlcsError
from flcs_shared.files import make_private_folder

SESSION_S = 30 * 86_400


class Sessions:
    """The folder is no part of a backup, which would bring back those who have signed out since."""

    def __init__(self, data: Path) -> None:
        self._folder = data / "sessions"

    def begin(self, record: Record) -> str:
        """Returns the token for the cookie."""
        token = secrets.token_urlsafe(32)
        try:
            make_private_folder(self._folder)
            for path in self._folder.iterdir():
                if not _current(path):
                    path.unlink(missing_ok=True)
            self._path(record, token).touch(0o600)
        except OSError as error:
            raise FlcsError(f"Cannot sign in, as the server cannot write: {error.strerror}.") from None
        return token

    def honours(self, record: Record, token: str) -> bool:
        return _current(self._path(record, token))

    def end(self, record: Record, token: str) -> None:
        self._path(record, token).unlink(missing_ok=True)

    def _path(self, record: Record, token: str) -> Path:
        return self._folder / record.sign(f"session {token}")


def _current(path: Path) -> bool:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime < SESSION_S
    return False
