"""Unpacked frames on their way through an engine, and into the store in the order that they came."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from flcs_server.reconstruct.chains import Unpacked
from flcs_server.reconstruct.engine import Engine, Task, TaskError
from flcs_server.store import Store, StoredFrame
from flcs_shared.images.batches import batches
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.sqlite import transaction

BATCH_FRAMES = 32


@dataclass(frozen=True)
class Job:
    frame: StoredFrame
    unpacked: Unpacked
    model: str

    @property
    def pixels(self) -> int:
        return self.unpacked.measurements.width * self.unpacked.measurements.height


class Finished(NamedTuple):
    """The frames of one task. If it has an `error`, they stay as they were."""

    frames: list[StoredFrame]
    error: TaskError | None = None


class Pipeline:
    """A frame's row changes only once its image is here, so whatever dies on the way loses only time.

    `save` keeps an image and returns its size, or 0. `see` gets each image once its row is up to date.
    """

    def __init__(
        self,
        store: Store,
        engine: Engine,
        refine: int | None,
        save: Callable[[StoredFrame, Rgb], int],
        see: Callable[[StoredFrame, Rgb], None],
    ) -> None:
        self._store, self._engine, self._refine, self._save, self._see = store, engine, refine, save, see
        self._running: deque[tuple[list[Job], Task]] = deque()

    @property
    def frames(self) -> list[int]:
        """The row ids of the frames on their way."""
        return [job.frame.id for jobs, _ in self._running for job in jobs]

    def add(self, jobs: Sequence[Job]) -> None:
        """Start tasks, each of one model."""
        full = self._engine.capacity().pixels
        for model in dict.fromkeys(job.model for job in jobs):
            for batch in batches((job for job in jobs if job.model == model), lambda job: job.pixels, full):
                frames = [job.unpacked.measurements for job in batch]
                self._running.append((batch, self._engine.start(model, frames, self._refine)))

    def clear(self) -> None:
        """Give up the frames on their way."""
        self._running.clear()

    def finish(
        self, *, wait: bool, arrived: Callable[[list[StoredFrame]], None] = lambda _: None
    ) -> Finished | None:
        """Store the oldest task's frames, if it is done, or too many are running, or `wait` is set.

        `arrived` is told of them when their images are here, before anything is done with those.
        """
        most = self._engine.capacity().tasks
        if not (self._running and (wait or len(self._running) > most or self._running[0][1].done())):
            return None
        jobs, task = self._running.popleft()
        frames = [job.frame for job in jobs]
        try:
            images = task.images()
        except TaskError as error:
            return Finished(frames, error)
        arrived(frames)
        made = [self._made(job, rgb) for job, rgb in zip(jobs, images, strict=True)]
        with transaction(self._store.db):
            self._store.frames.mark_reconstructed(made)
        for frame, rgb in zip(frames, images, strict=True):
            self._see(self._store.frames[frame.id], rgb)
        return Finished(frames)

    def _made(self, job: Job, rgb: Rgb) -> StoredFrame:
        seen = job.unpacked.measurements
        frame = replace(job.frame, sampler=job.unpacked.sampler, model=job.model, refine=self._refine)
        size = self._save(job.frame, rgb)
        return replace(frame, width=seen.width, height=seen.height, checksum=seen.checksum, image_bytes=size)
