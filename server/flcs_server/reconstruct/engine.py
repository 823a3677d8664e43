"""Where measurements become images: in this process, or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from flcs_server.reconstruct.models import ModelCache
from flcs_shared.codec.unpack import Measurements
from flcs_shared.errors import FlcsError, InputError
from flcs_shared.extras import require
from flcs_shared.images.resize import Rgb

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
    def __init__(self, models: ModelCache) -> None:
        self._models = models

    def capacity(self) -> Capacity:
        return Capacity(0, BATCH_PIXELS)

    def start(self, model: str, frames: Sequence[Measurements], refine: int | None) -> Task:
        return _Finished(self._models.get(model).reconstruct(frames, refine))

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class RayAddress:
    name: str  # as Ray takes it: local, auto or HOST:PORT
    head: tuple[str, int] | None = None

    @classmethod
    def parse(cls, text: str) -> RayAddress:
        """Raises if --ray cannot be used with this address, or at all."""
        require("ray", "torch", "ray")
        name = text.strip().lower()
        if name in ("local", "auto"):
            return cls(name)
        with suppress(ValueError):
            parts = urlsplit(f"//{name}")
            if parts.hostname and parts.port and parts.netloc == name and "@" not in name:
                return cls(name, (parts.hostname, parts.port))
        raise InputError(
            f"--ray {text} is not the address of a Ray cluster. Give `local` to use this machine's cores. Or "
            "join it to a cluster with `ray start`, and give `auto` or the head as HOST:PORT."
        )
