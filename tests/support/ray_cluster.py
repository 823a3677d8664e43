"""A Ray cluster on loopback that contacts nothing outside this machine.

Turning usage reports and the dashboard off is not enough for that. `environment` and `Cluster` say what else
it takes.
"""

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
import sys, ray
cluster = ray.init(
    "local", num_cpus=int(sys.argv[1]), num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
    object_store_memory=300 << 20, _temp_dir=sys.argv[2], log_to_driver=False,
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def environment():
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # A head that `ray start` made reports that reports are off.
        # Despite its name, this binds to loopback on Linux too, and Ray does not look for a route outside.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }


class Cluster:
    """Processes that join it need `variables` in their environment."""

    def __init__(self, workers=2):
        self._workers = workers
        self.variables = environment()

    def __enter__(self):
        self._home = Path(tempfile.mkdtemp(prefix="ray"))  # Short, since Unix sockets go under it.
        # Without this file, the head asks the clouds' metadata addresses which of them it runs on.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self._head = subprocess.Popen(
            [sys.executable, "-c", _HEAD, str(self._workers), self._home],
            env=os.environ | self.variables | {"HOME": str(self._home)},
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
                if Path(f"/proc/{pid}/cmdline").read_text().startswith("ray::reconstruct"):
                    busy.append(pid)
        return busy
