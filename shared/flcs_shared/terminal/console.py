"""What all the commands share: messages, logging and exit codes.

Results go to standard output. Messages, logs and progress go to standard error.
"""

import io
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from flcs_shared.errors import FlcsError
from flcs_shared.extras import failed_library, import_failure
from flcs_shared.terminal.interrupt import INTERRUPTED as INTERRUPTED

T = TypeVar("T", covariant=True)

_CLEAR_LINE = "\r\x1b[K"


class Counted(Protocol[T]):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[T]: ...


def run(app: Callable[[], object]) -> None:
    """Run a command-line app. An error that the user can act on becomes one line and an exit code."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    level = logging.DEBUG if os.environ.get("FLCS_DEBUG") else logging.INFO
    for package in ("flcs_shared", "flcs_edge", "flcs_model", "flcs_export", "flcs_server"):
        logging.getLogger(package).setLevel(level)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a path that is not UTF-8
    try:
        app()
    except FlcsError as error:
        logging.getLogger(__name__).debug("Raised here:", exc_info=True)
        say(f"Error: {for_terminal(error)}")
        sys.exit(error.exit_code)
    except Exception as error:
        if library := failed_library(error):
            cause = import_failure(library, error)
        elif isinstance(error, OSError) and error.strerror is not None:
            where = f": {error.filename}" if error.filename else ""
            cause = f"{error.strerror}{where}. Check the path, its permissions and the free space."
        else:
            raise
        logging.getLogger(__name__).debug("Raised here:", exc_info=True)
        say(f"Error: {cause}")
        sys.exit(1)


def as_flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def for_terminal(error: FlcsError) -> str:
    """The error's message, with its parameters spelled as flags."""
    return error.spelled(as_flag)


class LogOnce:
    """Logs each message once until `reset` or `repeat_s`, so that a fault or a flood cannot fill the log."""

    def __init__(
        self,
        log: logging.Logger,
        *,
        level: int = logging.WARNING,
        most: int = 1000,
        repeat_s: float = math.inf,
    ) -> None:
        self._log, self._level, self._most, self._repeat_s = log, level, most, repeat_s
        self._seen: dict[str, float] = {}

    def __call__(self, message: str, level: int | None = None) -> None:
        now, last = time.monotonic(), self._seen.get(message)
        if len(self._seen) < self._most if last is None else now - last > self._repeat_s:
            self._seen[message] = now
            self._log.log(level or self._level, "%s", message)

    def reset(self) -> None:
        self._seen.clear()


def say(message: str) -> None:
    """Print a line on standard error, in place of any progress line."""
    print(_CLEAR_LINE * sys.stderr.isatty() + message, file=sys.stderr, flush=True)


def progress(items: Counted[T], label: str) -> Iterator[T]:
    """Yield `items` and show how far the work is: in place on a terminal, else a line every ten seconds."""
    terminal, total = sys.stderr.isatty(), len(items)
    start = shown = time.monotonic()
    try:
        for done, item in enumerate(items):
            now = time.monotonic()
            if done and now - shown >= (0.2 if terminal else 10):
                shown = now
                left = (now - start) / done * (total - done)
                line = f"{label}: {done} of {total}, about {left:.0f} s left"
                print(_CLEAR_LINE + line if terminal else line + "\n", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        if terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
