"""The worker in a process of its own, so that it can lag, or die, while ingest goes on."""

import json
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from flcs_server.children import end_with_parent, start_child
from flcs_server.store import Store
from flcs_shared.errors import FlcsError, ModelError
from flcs_shared.extras import require
from flcs_shared.terminal import console

log = logging.getLogger("flcs_server.reconstruct")

_CANNOT_START = 78
_RESTART_S = 2
_IDLE_S = 0.1
_TRIM_EVERY_S = 5


class WorkerProcess:
    """Copies the starter and `model` into the store, then reconstructs. It ends when this process does."""

    def __init__(
        self, data: Path, *, model: Path | None, refine: int | None, image_cap: int, ray: str | None = None
    ) -> None:
        self._settings = {
            "data": str(data),
            "model": model and str(model),
            "refine": refine,
            "cap": image_cap,
            "ray": ray,
        }
        if ray is not None:
            from flcs_server.reconstruct.engine import RayAddress

            RayAddress.parse(ray)
        self._child: subprocess.Popen[str] | None = None
        self._started = 0.0

    def __enter__(self) -> Self:
        require("server", "torch")
        self._start(crashed=False)
        return self

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            with self._child as child, suppress(OSError):  # They may all have ended.
                os.killpg(child.pid, signal.SIGKILL)  # The group holds a local Ray cluster too.

    def check(self) -> None:
        """Restart a worker that has died. Raises if it could not load its model."""
        if self._child is None or self._child.poll() is None:
            return
        if self._child.returncode == _CANNOT_START and self._child.stdout:
            raise ModelError(self._child.stdout.read().strip())
        if time.monotonic() - self._started > _RESTART_S:
            log.warning("Reconstruction died (status %d). Starting it again.", self._child.returncode)
            self.__exit__()
            self._start(crashed=True)

    def _start(self, *, crashed: bool) -> None:
        self._started = time.monotonic()
        env = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}  # Spinning threads suffer on shared cores.
        settings = json.dumps({**self._settings, "crashed": crashed})
        self._child = start_child(__name__, settings, answers=True, env=env)


def _work(data: str, model: str | None, refine: int | None, cap: int, ray: str | None, crashed: bool) -> None:
    end_with_parent(lambda: os.killpg(os.getpid(), signal.SIGKILL))
    from flcs_model.load import load_model
    from flcs_server.worker.loop import Worker

    try:
        starter = load_model(None)
        # After a crash the file may have gone, and the store has its copy.
        chosen = load_model(Path(model)) if model and (not crashed or Path(model).exists()) else None
    except FlcsError as error:
        print(error, flush=True)
        sys.exit(_CANNOT_START)
    with Store(Path(data)) as store:
        store.db.execute("PRAGMA synchronous = NORMAL")  # What a power cut takes from here is done again.
        worker = Worker(store, refine=refine, image_cap=cap, ray=ray)
        ready = failing = False
        trimmed = 0.0
        while True:
            try:
                if not ready:
                    store.models.add(starter, chosen=False)
                    if chosen:
                        store.models.add(chosen)
                    if crashed:
                        worker.count_crash()
                    else:
                        worker.retry_undecodable()
                    ready = True
                if time.monotonic() - trimmed > _TRIM_EVERY_S:
                    trimmed = time.monotonic()
                    worker.image_cache.trim()
                if not worker.step():
                    time.sleep(_IDLE_S)
                failing = False
            except sqlite3.Error as error:
                if not failing:
                    log.error("Reconstruction waits. %s", store.explain(error))
                failing = True
                time.sleep(_RESTART_S)


if __name__ == "__main__":
    console.run(lambda: _work(**json.loads(sys.argv[1])))
