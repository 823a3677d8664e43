"""Reconstruction as Ray tasks, on a cluster that is kept from contacting any machine outside it.

Tasks keep only a cache of models, so Ray may run one again anywhere. Turning Ray's usage reports and
dashboard off does not stop all its outside contacts, and docs/scaling.md lists the others.
"""

from __future__ import annotations

import logging
import os
import secrets
import site
import socket
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import NodeDiedError, OutOfMemoryError, RayError, WorkerCrashedError

from flcs_model.load import model_from_bytes
from flcs_model.model import Model
from flcs_server.reconstruct.engine import BATCH_PIXELS, Capacity, ClusterError, RayAddress, Task, TaskError
from flcs_server.reconstruct.models import ModelCache
from flcs_shared.codec.unpack import Measurements
from flcs_shared.images.resize import Rgb

_CONNECT_S = 5
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # A head may otherwise report that reports are off.
    # Despite the name, on Linux too: Ray takes loopback for its own address, and asks for no route to a
    # public one. A client of a real cluster still gets its address from this machine's node.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

log = logging.getLogger(__name__)

RELEASE = version("flcs")
_CPU_TASK_PIXELS = 640 * 480
_MOST_PIXELS = 256 * 640 * 480  # in flight, at about 12 bytes each in Ray's object store
_RETRIES = 3
_RECOUNT_S = 10
_PATIENCE_S = 60  # for an autoscaler to bring a first machine
_CACHED_MODELS = 16

_cache: OrderedDict[str, Model] = OrderedDict()


def connect(address: RayAddress, home: Path) -> None:
    """`home` is a folder for a local cluster's settings. Raises ClusterError."""
    try:
        if address.name == "local":
            start_local(home)
        else:
            if address.head:  # Ray itself would try for minutes.
                socket.create_connection(address.head, _CONNECT_S).close()
            _hush()
            ray.init(address.name, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        ray.shutdown()
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ClusterError(
            f"Cannot join the Ray cluster at {address.name} ({cause}). "
            "Check that this machine is one of its nodes and has its token, or leave --ray out."
        ) from error


def start_local(home: Path, cpus: int | None = None) -> str:
    """Start a cluster on loopback that ends with this process, and join it. Returns its address."""
    _hush()
    home.mkdir(exist_ok=True)
    # Without this file in its home, a head asks the clouds' metadata services which of them it runs on.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["RAY_AUTH_MODE"] = "token"  # or any user of this machine could run code as this one
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with _variables({"HOME": str(home.resolve()), "PYTHONUSERBASE": site.getuserbase()}):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray asks a metadata service about any TPU that it finds.
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    return str(ray.get_runtime_context().gcs_address)


def _hush() -> None:
    os.environ.update(_QUIET)  # for the processes that Ray starts
    ray_constants.ENABLE_RAY_CLUSTER = False  # This one read the variable when it imported Ray.


@contextmanager
def _variables(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _model(model_id: str, file: Any) -> Model:
    if model_id not in _cache:
        _cache[model_id] = model_from_bytes(ray.get(file))
    _cache.move_to_end(model_id)
    if len(_cache) > _CACHED_MODELS:
        _cache.popitem(last=False)
    return _cache[model_id]


def reconstruct(
    release: str, model_id: str, file: list[Any], frames: Sequence[Measurements], refine: int | None
) -> list[Rgb]:
    """Runs on a worker. The model's file is in a list, so that Ray fetches it only when it is not cached."""
    if release != RELEASE:
        raise RuntimeError(f"a worker has flcs {RELEASE}, and this server has {release}")
    model = _model(model_id, file[0])
    try:
        return model.reconstruct(frames, refine)
    except Exception as error:
        raise TaskError(repr(error)) from error


class RayEngine:
    """Uses the cluster's GPUs if it has any, and else its CPUs, a task to each."""

    def __init__(self, models: ModelCache, address: RayAddress, home: Path) -> None:
        self._models = models
        self._address = address
        self._home = home
        self._files: dict[str, Any] = {}
        self._workers: int | None = None
        self._kind = "CPU"
        self._counted = 0.0
        self._task: Any = None

    def capacity(self) -> Capacity:
        if self._workers is None or time.monotonic() - self._counted > _RECOUNT_S:
            self._count()
        pixels = BATCH_PIXELS if self._kind == "GPU" else _CPU_TASK_PIXELS
        return Capacity(min(2 * (self._workers or 1), _MOST_PIXELS // pixels), pixels)

    def start(self, model: str, frames: Sequence[Measurements], refine: int | None) -> Task:
        with _explained():
            if model not in self._files:
                self._files[model] = ray.put(self._models.file(model))
            result = self._task.remote(RELEASE, model, [self._files[model]], frames, refine)
        return _RayTask(result, self._kind)

    def close(self) -> None:
        self._files.clear()
        self._workers = None
        ray.shutdown()

    def _count(self) -> None:
        if not ray.is_initialized():
            connect(self._address, self._home)
        kind = "GPU" if _have("GPU") else "CPU"
        workers, self._counted = _have(kind), time.monotonic()
        if (workers, kind) != (self._workers, self._kind):
            self._workers, self._kind = workers, kind
            log.info("Reconstructing on %d %ss of the Ray cluster.", workers, kind)
            # By default Ray ends a worker after each GPU task, and the model would be loaded every time.
            options = ray.remote(num_cpus=1, num_gpus=int(kind == "GPU"), max_calls=0, max_retries=_RETRIES)
            self._task = options(reconstruct)


def _have(kind: str) -> int:
    with _explained():
        return int(ray.cluster_resources().get(kind, 0))


class _RayTask:
    def __init__(self, result: Any, kind: str) -> None:
        self._result = result
        self._kind = kind

    def done(self) -> bool:
        with _explained():
            return bool(ray.wait([self._result], timeout=0)[0])

    def images(self) -> list[Rgb]:
        with _explained():
            while not ray.wait([self._result], timeout=_PATIENCE_S)[0]:
                if not _have(self._kind):
                    raise ClusterError(
                        f"The Ray cluster has no {self._kind}s to work on. Add a machine to it."
                    )
            return [rgb.copy() for rgb in ray.get(self._result)]  # Ray's arrays are read-only.


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        log.debug("Raised here:", exc_info=True)
        cause = str(getattr(error, "cause", error)).strip().rpartition("\n")[2]
        if isinstance(error, TaskError | WorkerCrashedError | OutOfMemoryError | NodeDiedError):
            raise TaskError(f"A task failed on the Ray cluster: {cause}") from error
        raise ClusterError(
            f"The Ray cluster cannot reconstruct ({cause}). "
            "Check that it is up, and that each of its machines has this release of flcs."
        ) from error
