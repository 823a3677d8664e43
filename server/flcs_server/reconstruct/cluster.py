"""Reconstruction as Ray tasks. They keep only a cache of models, so Ray may run one again anywhere."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import NodeDiedError, OutOfMemoryError, RayError, WorkerCrashedError

from flcs_model.model import Model
from flcs_server.reconstruct.engine import BATCH_PIXELS, Capacity, ClusterError, RayAddress, Task, TaskError
from flcs_server.reconstruct.models import Models
from flcs_server.reconstruct.ray_session import connect
from flcs_shared.images import Rgb
from flcs_shared.unpack import Measurements

log = logging.getLogger(__name__)

_RELEASE = version("flcs")
_CPU_TASK_PIXELS = 640 * 480
_MOST_PIXELS = 256 * 640 * 480  # in flight, at about 12 bytes each in Ray's object store
_RETRIES = 3
_RECOUNT_S = 10
_PATIENCE_S = 60  # for an autoscaler to bring a first machine
_CACHED_MODELS = 16

_cache: OrderedDict[str, Model] = OrderedDict()


def _model(model_id: str, file: Any) -> Model:
    if model_id not in _cache:
        _cache[model_id] = Model.from_bytes(ray.get(file))
    _cache.move_to_end(model_id)
    if len(_cache) > _CACHED_MODELS:
        _cache.popitem(last=False)
    return _cache[model_id]


def reconstruct(
    release: str, model_id: str, file: list[Any], frames: Sequence[Measurements], refine: int | None
) -> list[Rgb]:
    """Runs on a worker. The model's file is in a list, so that Ray fetches it only when it is not cached."""
    if release != _RELEASE:
        raise RuntimeError(f"a worker has flcs {_RELEASE}, and this server has {release}")
    model = _model(model_id, file[0])
    try:
        return model.reconstruct(frames, refine)
    except Exception as error:
        raise TaskError(repr(error)) from error


class RayEngine:
    """Uses the cluster's GPUs if it has any, and else its CPUs, a task to each."""

    def __init__(self, models: Models, address: RayAddress, home: Path) -> None:
        self._models = models
        self._address = address
        self._home = home
        self._release = _RELEASE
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
            result = self._task.remote(self._release, model, [self._files[model]], frames, refine)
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
