"""Child processes that run a module of flcs."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence


def python_command(module: str, *arguments: str) -> list[str]:
    """-P keeps files in the working folder from standing in for modules."""
    return [sys.executable, "-P", "-m", module, *arguments]


def start_child(
    module: str,
    *arguments: str,
    answers: bool = False,
    descriptors: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
) -> subprocess.Popen[str]:
    """Start a module that calls `end_with_parent`. If it `answers`, its standard output is a pipe."""
    return subprocess.Popen(
        python_command(module, *arguments),
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if answers else None,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the parent.
        text=True,
    )


def end_with_parent(end: Callable[[], object] = lambda: os._exit(0)) -> None:
    """Call `end` when standard input closes, which the kernel sees to however the parent dies."""

    def wait() -> None:
        os.read(0, 1)
        end()

    threading.Thread(target=wait, daemon=True).start()
