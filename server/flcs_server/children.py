"""The child processes of `listen`: how one is started, watched and started again, and how it runs."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import IO, ClassVar, Self

from flcs_shared.terminal import console

log = logging.getLogger(__name__)


def python_command(module: str, *arguments: str) -> list[str]:
    """-P keeps files in the working folder from standing in for modules."""
    return [sys.executable, "-P", "-m", module, *arguments]


class Child:
    """A process that ends when this one does. A subclass's `start` calls `_spawn`."""

    DIED: ClassVar[str]
    """What the log says when it has."""
    RESTART_S: ClassVar[float] = 0
    """The least time between two starts."""
    ENV: ClassVar[Mapping[str, str]] = {}
    """Defaults for its environment."""

    _process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        """Kill it. No child holds anything that is not in the store."""
        if self._process:
            with self._process as process:
                process.kill()
            self._process = None

    def check(self) -> None:
        """Start it again if it has died."""
        if self._status() is not None and time.monotonic() - self._started > self.RESTART_S:
            log.warning("%s (status %d). Starting it again.", self.DIED, self._status())
            self.stop()
            self.start()

    def _status(self) -> int | None:
        return self._process.poll() if self._process else None

    def _spawn(self, module: str, listener: socket.socket | None = None, **settings: object) -> None:
        """Run a module that calls `run_child`. It inherits `listener`, as the setting `descriptor`."""
        if listener:
            settings["descriptor"] = listener.fileno()
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            python_command(module, json.dumps(settings, default=str)),
            env={**self.ENV, **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()] if listener else [],
            start_new_session=True,  # Ctrl-C is for the parent.
            text=True,
        )

    def _output(self) -> IO[str]:
        assert self._process and self._process.stdout
        return self._process.stdout


def run_child(main: Callable[..., object], end: Callable[[], object] = lambda: os._exit(0)) -> None:
    """In the child, call `main` with the settings.

    `end` is called when standard input closes, which the kernel sees to however the parent dies.
    """

    def wait() -> None:
        os.read(0, 1)
        end()

    threading.Thread(target=wait, daemon=True).start()
    console.run(lambda: main(**json.loads(sys.argv[1])))
