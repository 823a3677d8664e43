"""Who is signed in: by a cookie in a browser, and by HTTP Basic or a bearer password in a program.

Each browser's session is an empty file, so that signing out ends every copy of its cookie.
"""

import asyncio
import base64
import hmac
import secrets
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from fastapi import HTTPException, Request

from flcs_server.web.password import Password, Record
from flcs_shared.errors import FlcsError
from flcs_shared.storage.files import make_private_folder

SESSION_S = 30 * 86_400

_WINDOW_S = 60
_GUESSES_EACH, _GUESSES_IN_ALL = 10, 100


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


class Logins:
    def __init__(self, data: Path) -> None:
        self.password = Password(data)
        self.sessions = Sessions(data)
        self._failures: deque[tuple[float, str]] = deque()
        self._turn = asyncio.Lock()
        self._last_good = ""

    async def signed_in(self, request: Request, record: Record) -> bool:
        if self.sessions.honours(record, request.cookies.get(cookie_name(record), "")):
            return True
        given = _credentials(request.headers.get("authorization", ""))
        return given is not None and await self.check(request, record, given)

    async def check(self, request: Request, record: Record, password: str) -> bool:
        """One at a time, so that guesses sent together are counted, and take one hash's memory."""
        client, signed = request.client.host if request.client else "", record.sign(f"password {password}")
        async with self._turn:
            while self._failures and self._failures[0][0] < time.monotonic() - _WINDOW_S:
                self._failures.popleft()
            own = sum(address == client for _, address in self._failures)
            if own >= _GUESSES_EACH or len(self._failures) >= _GUESSES_IN_ALL:
                wait = {"Retry-After": str(_WINDOW_S)}
                raise HTTPException(429, "Too many wrong passwords. Try again in a minute.", wait)
            if hmac.compare_digest(signed, self._last_good) or await asyncio.to_thread(
                record.admits, password
            ):
                self._last_good = signed
                return True
            self._failures.append((time.monotonic(), client))
            return False


def cookie_name(record: Record) -> str:
    """A browser shares cookies between ports, so two servers on one machine need two names."""
    return f"flcs-{record.salt[:8]}"


def _credentials(header: str) -> str | None:
    scheme, _, value = header.partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).decode().partition(":")[2]
        return value.encode("latin-1").decode() if scheme.lower() == "bearer" else None
    except ValueError:
        return None
