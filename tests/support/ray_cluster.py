"""The cluster of `--ray local`, in a process of its own, so that others can join it by its address."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_HEAD = """
import sys
from pathlib import Path
from flcs_server.reconstruct.ray import start_local
print(start_local(Path(sys.argv[1]), int(sys.argv[2])), flush=True)
sys.stdin.read()
"""


class Cluster:
    """Processes that join it need `variables` in their environment."""

    def __init__(self, workers=2):
        self._workers = workers

    def __enter__(self):
        self._home = Path(tempfile.mkdtemp(prefix="ray"))  # Short, since Unix sockets go under it.
        self.variables = {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_TMPDIR": str(self._home)}
        self._head = subprocess.Popen(
            [sys.executable, "-c", _HEAD, self._home, str(self._workers)],
            env=os.environ | self.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.address = self._head.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:"), self.address
        return self

    def __exit__(self, *_):
        pids = self.processes()
        with self._head:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self._home, ignore_errors=True)

    def processes(self):
        """The head and all its descendants."""
        found = [self._head.pid]
        for pid in found:
            with suppress(OSError):
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    found += map(int, children.read_text().split())
        return found

    def busy_workers(self):
        busy = []
        for pid in self.processes():
            with suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_text().startswith("ray::Worker.call"):
                    busy.append(pid)
        return busy
