"""Workers as processes on this machine."""

import math
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar, cast

from flcs_server.children import Child, run_child
from flcs_server.reconstruct.pool import Hello, TaskError, attempt
from flcs_server.reconstruct.runner import Runner

_CGROUP = Path("/sys/fs/cgroup")
_WORKER_BYTES = 1 << 30  # docs/scaling.md has the figures


def machine_size() -> int:
    """A worker for each core that this process may use, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # These hold a container's limits. Outside one they are missing, or say "max".
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    with suppress(OSError, ValueError):
        memory = min(memory, int((_CGROUP / "memory.max").read_text()))
    return max(min(cores, memory // _WORKER_BYTES), 1)


class Process(Child):
    """A `pool.Channel`."""

    DIED = "Reconstruction died"
    ENV: ClassVar = {
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
        # glibc would otherwise give each large array back to the kernel, and fault its pages in for the next.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }

    def __init__(self, states: Path | None, number: int) -> None:
        self._settings = {"states": states, "number": number}
        self._lock = threading.Lock()

    def open(self) -> Hello:
        self.close()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs, self._lock:
            self._spawn(__name__, theirs, **self._settings)
        if isinstance(hello := self.call(Runner.hello), Exception):
            raise hello
        return cast(Hello, hello)

    def alive(self) -> bool:
        with self._lock:
            return self.pid is not None and self._status() is None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._connection.send((function, *arguments))
            return self._connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            raise TaskError(f"{self.DIED} in a worker.") from error

    def close(self) -> None:
        with self._lock:
            self.stop()


def _serve(states: str | None, number: int, descriptor: int) -> None:
    runner = Runner(Path(states) if states else None, number)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send(attempt(runner, *connection.recv()))


if __name__ == "__main__":
    run_child(_serve)
