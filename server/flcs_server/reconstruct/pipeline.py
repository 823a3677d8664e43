"""Unpacked frames on their way through an engine, and into the store in the order that they came."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flcs_server.reconstruct.chains import Unpacked
from flcs_server.reconstruct.engine import Engine, Task
from flcs_server.store import Store, StoredFrame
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


class Pipeline:
    """A frame's row changes only once its image is here, so whatever dies on the way loses only time."""

    def __init__(self, engine: Engine, refine: int | None) -> None:
        self._engine = engine
        self._refine = refine
        self._running: deque[tuple[list[Job], Task]] = deque()

    @property
    def frames(self) -> list[int]:
        """The row ids of the frames on their way."""
        return [job.frame.id for jobs, _ in self._running for job in jobs]

    def add(self, jobs: Sequence[Job]) -> None:
        """Start tasks, each of one model."""
        full = self._engine.capacity().pixels
        for model in dict.fromkeys(job.model for job in jobs):
            batches: list[list[Job]] = []
            for job in jobs:
                if job.model == model:
                    if not batches or sum(j.pixels for j in batches[-1]) >= full:
                        batches.append([])
                    batches[-1].append(job)
            for batch in batches:
                frames = [job.unpacked.measurements for job in batch]
                self._running.append((batch, self._engine.start(model, frames, self._refine)))

    def take(self, *, wait: bool) -> tuple[list[Job], Task] | None:
        """The oldest task, if it is done, or too many are running, or `wait` is set."""
        most = self._engine.capacity().tasks
        if self._running and (wait or len(self._running) > most or self._running[0][1].done()):
            return self._running.popleft()
        return None


def record(
    store: Store,
    jobs: Sequence[Job],
    images: Sequence[Rgb],
    refine: int | None,
    save: Callable[[StoredFrame, Rgb], int],
) -> list[tuple[StoredFrame, Rgb]]:
    """Save the images and say in the store how they were made. Returns each new row with its image."""
    rows = []
    for job, rgb in zip(jobs, images, strict=True):
        seen, made = job.unpacked.measurements, (job.unpacked.sampler, job.model, refine)
        rows.append((*made, seen.width, seen.height, seen.checksum, save(job.frame, rgb), job.frame.id))
    with transaction(store.db):
        store.db.executemany(
            "UPDATE frames SET state = 1, problem = NULL, sampler = ?, model = ?, refine = ?, width = ?, "
            "height = ?, checksum = ?, image_bytes = ? WHERE id = ?",
            rows,
        )
    return [
        (store.frames.select("f.id = ?", job.frame.id)[0], rgb) for job, rgb in zip(jobs, images, strict=True)
    ]
