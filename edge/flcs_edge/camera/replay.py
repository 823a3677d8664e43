"""Files in place of a camera: a folder of images, one image, or a video."""

import hashlib
import logging
import os
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Protocol

from flcs_edge.camera import Frame
from flcs_edge.config import Config
from flcs_shared.codec.body import check_size
from flcs_shared.errors import InputError
from flcs_shared.images.files import natural_key
from flcs_shared.images.resize import resize
from flcs_shared.images.timelapse import Reader, Shot, in_time_order, is_video
from flcs_shared.terminal.console import LogOnce, for_terminal

log = logging.getLogger(__name__)

_BATCH = 1000  # marks to a commit


class Ledger(Protocol):
    """Holds the marks of what has been replayed: one for each picture, and one for each file as it stood."""

    def has_taken(self, mark: bytes) -> bool: ...

    def note_taken(self, marks: list[bytes]) -> None: ...

    def position(self) -> tuple[str | int, float] | None:
        """The last name or frame number that release 0.1.0 took from this source, and when."""

    def drop_position(self) -> None: ...


class Replay:
    """Gives each picture of a folder or video that the ledger lacks. One image is new at every run."""

    live = False

    def __init__(self, source: Path, config: Config, ledger: Ledger | None) -> None:
        if not source.exists():
            raise InputError(f"There is no {source}. Give --source a folder of images, an image or a video.")
        self._source, self._size, self._ledger = source.resolve(), config.size, ledger
        self._reader = Reader(None, config.time_format, config.taken_every, LogOnce(log))
        self._tried: set[bytes] = set()  # the files that this run has looked at
        self._failures: list[InputError] = []
        self._any_taken = False
        self._frames = self._folder() if source.is_dir() else self._file(source)

    def take(self) -> Frame | None:
        return next(self._frames, None)

    def _file(self, path: Path) -> Iterator[Frame]:
        if not is_video(path):
            (shot,) = self._reader.folder(path)
            yield self._frame(shot)
            return
        position = self._ledger.position() if self._ledger else None
        done = int(position[0]) if position else 0
        for shot in self._reader.video(path):  # Seeking is not exact in every container.
            if shot.number > done and not self._has_taken(picture := shot.identity()):
                yield self._frame(shot, picture)

    def _folder(self) -> Iterator[Frame]:
        """Lists the folder again after each round, for the files that have come or grown meanwhile."""
        self._adopt_position()
        while (yield from self._round()):
            pass
        if self._failures and not self._any_taken:
            first = self._failures[0]
            raise InputError(f"None of the images in {self._source} can be used. {first}", *first.parameters)
        if self._failures:
            log.warning("%d images were skipped, and are tried again at the next run.", len(self._failures))

    def _round(self) -> Generator[Frame, None, bool]:
        """The new pictures of the folder as it now stands, in order of time. Returns whether it had any."""
        fresh: dict[Path, bytes] = {}

        def is_new(path: Path) -> bool:
            if self._has_taken(mark := _mark(path)):
                self._any_taken = True
            elif mark not in self._tried:
                fresh[path] = mark
            return path in fresh

        shots = in_time_order(self._reader.folder(self._source, is_new))
        self._tried.update(fresh.values())
        self._note(fresh[path] for path in fresh.keys() - {shot.path for shot in shots})
        repeats, known, given = [], 0, False
        for shot in shots:
            mark, frame = fresh[shot.path], None
            try:
                if self._has_taken(picture := shot.identity()):
                    repeats.append(mark)
                    known += 1
                else:
                    frame = self._frame(shot, picture, mark)
            except InputError as error:
                self._failures.append(InputError(str(error), *error.parameters))  # A traceback holds pixels.
                log.warning("Skipped %s. %s", shot.path.name, for_terminal(error))
            if frame or len(repeats) == _BATCH:
                self._note(repeats)
                repeats.clear()
            if frame and _mark(shot.path) == mark:  # Or it grew while it was read, and waits a round.
                yield frame
            given = given or frame is not None
        self._note(repeats)
        if known:
            log.info("%d images were taken before, under another name or in another folder.", known)
        self._any_taken = self._any_taken or given or known > 0
        return given

    def _adopt_position(self) -> None:
        """Enter in the ledger what release 0.1.0 took: the names up to its last, less any that came later."""
        if not self._ledger or not (position := self._ledger.position()):
            return
        last, stopped = self._source / str(position[0]), position[1]
        copied = last.exists() and last.stat().st_ctime > stopped  # Then no file shows when it came.

        def was_taken(path: Path) -> bool:
            came_later = not copied and path.exists() and path.stat().st_ctime > stopped
            return natural_key(path) <= natural_key(last) and not (came_later or self._has_taken(_mark(path)))

        def marks() -> Iterator[bytes]:
            for shot in self._reader.folder(self._source, was_taken):
                with suppress(InputError):
                    yield from (shot.identity(), _mark(shot.path))

        self._note(marks())
        self._ledger.drop_position()

    def _frame(self, shot: Shot, picture: bytes | None = None, file: bytes | None = None) -> Frame:
        rgb = resize(shot.read(), self._size)
        check_size((rgb.shape[1], rgb.shape[0]))
        taken = time.time() if shot.number and not shot.taken else shot.time
        return Frame(rgb, taken, picture=picture, file=file)

    def _has_taken(self, mark: bytes) -> bool:
        return self._ledger is not None and self._ledger.has_taken(mark)

    def _note(self, marks: Iterable[bytes]) -> None:
        """A batch at a time, so that a run that ends at its deadline has still come further."""
        rest = iter(marks)
        while self._ledger and (batch := list(islice(rest, _BATCH))):
            self._ledger.note_taken(batch)


def _mark(path: Path) -> bytes:
    """Stands for a file until it changes or moves, so that a file that has been taken is not read again."""
    facts: tuple[int, ...] = ()
    with suppress(OSError):
        stat = path.stat()
        facts = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return hashlib.sha256(os.fsencode(f"{path} {facts}")).digest()[:8]
