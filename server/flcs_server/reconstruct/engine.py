"""Where measurements become images: in this process, or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from flcs_server.reconstruct.models import Models
from flcs_shared.errors import FlcsError, InputError
from flcs_shared.extras import require
from flcs_shared.images import Rgb
from flcs_shared.unpack import Measurements

BATCH_PIXELS = 8 * 640 * 480


class ClusterError(FlcsError):
    """The cluster is away or cannot run flcs. No frame is to blame."""


class TaskError(FlcsError):
    """A task failed or kept killing its worker. One of its frames may be to blame."""


class Task(Protocol):
    def done(self) -> bool: ...

    def images(self) -> list[Rgb]:
        """Wait for them. Raises TaskError or ClusterError."""


@dataclass(frozen=True)
class Capacity:
    tasks: int  # how many to leave running while the caller prepares more
    pixels: int  # a task is full at this many


class Engine(Protocol):
    def capacity(self) -> Capacity:
        """Raises ClusterError."""

    def start(self, model: str, frames: Sequence[Measurements], refine: int | None) -> Task: ...

    def close(self) -> None:
        """Let go of the cluster. The next `capacity` joins it again."""


@dataclass(frozen=True)
class _Finished:
    rebuilt: list[Rgb]

    def done(self) -> bool:
        return True

    def images(self) -> list[Rgb]:
        return self.rebuilt


class LocalEngine:
    def __init__(self, models: Models) -> None:
        self._models = models

    def capacity(self) -> Capacity:
        return Capacity(0, BATCH_PIXELS)

    def start(self, model: str, frames: Sequence[Measurements], refine: int | None) -> Task:
        return _Finished(self._models.get(model).reconstruct(frames, refine))

    def close(self) -> None:
        pass


def open_engine(models: Models, ray: str | None) -> Engine:
    if ray is None:
        return LocalEngine(models)
    head = ray_head(ray)
    from flcs_server.reconstruct.cluster import RayEngine

    return RayEngine(models, head)


def ray_head(address: str) -> tuple[str, int] | None:
    """The host and port in a --ray address, or None for `auto`. Raises if it cannot be used."""
    require("ray", "torch", "ray")
    if address.strip() == "auto":
        return None
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(
        f"--ray {address} is not the address of a Ray cluster. Join this machine to one with `ray start`, "
        "and give its head as HOST:PORT, such as 10.0.0.5:6379, or give `auto`."
    )
