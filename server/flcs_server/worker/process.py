"""The worker in a process of its own, so that it can lag, or die, while ingest goes on."""

import logging
import os
import signal
import sqlite3
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from flcs_server.children import Child, run_child
from flcs_server.reconstruct.engine import RayAddress
from flcs_server.store import Store
from flcs_shared.errors import FlcsError, ModelError
from flcs_shared.extras import require
from flcs_shared.terminal.console import LogOnce, for_terminal

log = logging.getLogger("flcs_server.reconstruct")

_CANNOT_START = 78
_RETRY_S = 2
_IDLE_S = 0.1
_TRIM_EVERY_S = 5


class WorkerProcess(Child):
    """Copies the starter and `model` into the store, then reconstructs."""

    DIED = "Reconstruction died"
    RESTART_S = 2
    ENV: ClassVar = {"OMP_WAIT_POLICY": "PASSIVE"}  # Spinning threads suffer on shared cores.

    def __init__(
        self, data: Path, *, model: Path | None, refine: int | None, image_cap: int, ray: str | None = None
    ) -> None:
        require("server", "torch")
        if ray is not None:
            RayAddress.parse(ray)
        self._settings = {"data": data, "model": model, "refine": refine, "cap": image_cap, "ray": ray}
        self._crashed = False

    def start(self) -> None:
        self._spawn(__name__, None, **self._settings, crashed=self._crashed)
        self._crashed = True  # Nothing else leads to a second start.

    def stop(self) -> None:
        if self.pid:
            with suppress(OSError):  # They may all have ended.
                os.killpg(self.pid, signal.SIGKILL)  # The group holds a local Ray cluster too.
        super().stop()

    def check(self) -> None:
        """Restart a worker that has died. Raises if it could not load its model."""
        if self._status() == _CANNOT_START:
            raise ModelError(self._output().read().strip())
        super().check()


def _work(data: str, model: str | None, refine: int | None, cap: int, ray: str | None, crashed: bool) -> None:
    from flcs_model.load import load_model
    from flcs_server.worker.loop import Worker

    try:
        starter = load_model(None)
        # After a crash the file may have gone, and the store has its copy.
        chosen = load_model(Path(model)) if model and (not crashed or Path(model).exists()) else None
    except FlcsError as error:
        print(for_terminal(error), flush=True)
        sys.exit(_CANNOT_START)
    with Store(Path(data)) as store:
        store.sync_lazily()
        worker = Worker(store, refine=refine, image_cap=cap, ray=ray)
        complain = LogOnce(log, level=logging.ERROR)
        ready, trimmed = False, 0.0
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
                complain.reset()
            except sqlite3.Error as error:
                complain(f"Reconstruction waits. {store.explain(error)}")
                time.sleep(_RETRY_S)


if __name__ == "__main__":
    run_child(_work, end=lambda: os.killpg(os.getpid(), signal.SIGKILL))
