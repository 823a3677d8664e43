"""The parent's side of a run: it gathers the packets, gives them to a worker, and sends what that lacks.

States never pass through here. A run names the one that it goes on from, and a worker that lacks it is sent
the packets since one that it has.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from flcs_model import BEFORE
from flcs_server.reconstruct.local import Process, machine_size
from flcs_server.reconstruct.pool import Pool, RayAddress, Slot, TaskError
from flcs_server.reconstruct.runner import Finish, Lack, Link, Recipe, Run, Runner
from flcs_server.reconstruct.states import Lane
from flcs_shared.codec.body import MAX_KEY_INTERVAL
from flcs_shared.errors import ChainError, FlcsError, InputError

log = logging.getLogger(__name__)

F = TypeVar("F")  # a frame, as its Source has it
_Talk = Generator[Run, Any, Any]

HERE = 0
"""As `workers`: start none, and do all the work in this process."""

_REPLAY_RUNS = 4  # Unpacking this many runs takes about as long as rebuilding one.
_TICK_S = 0.1


def open_pool(
    workers: int | None = None, ray: str | None = None, data: Path | None = None, *, serving: bool = False
) -> Pool:
    """By default a job begins in this process, and goes on with as many workers as the machine has room for.

    A pool that is `serving` has a worker from the start, and its workers save states under `data`.
    """
    if workers is not None and workers < 0:
        raise InputError(f"`workers` cannot be {workers}. Give 1 or more.", "workers")
    states = data / "states" if data and serving else None
    if ray is not None:
        address = RayAddress.parse(ray)
        from flcs_server.reconstruct.ray import RayPool

        assert data
        return RayPool(address, data / "ray", states, workers)
    if workers == HERE:
        return Pool(partial(Process, states), 1, here=Slot(Runner(states)))
    if workers or serving:
        return Pool(partial(Process, states), workers or machine_size(), spare=serving)
    return Pool(partial(Process, None), machine_size(), here=Slot(Runner()))


class Source(Protocol[F]):
    """Where the packets are: a store, or a folder."""

    def link(self, frame: F) -> Link: ...

    def parent(self, frame: F) -> F:
        """The frame before it. Raises ChainError."""

    def child(self, frame: F) -> F | None: ...

    def file(self, recipe: Recipe) -> bytes:
        """Of the recipe's model, or else of its sampler. Raises ModelError."""


class Wanted(NamedTuple):
    """A frame, with how to make it or why it cannot be made."""

    frame: Any
    stretch: int
    recipe: Recipe | FlcsError


@dataclass(eq=False)
class Order(Generic[F]):
    """Consecutive frames of one stretch, of which only the first may be a key frame."""

    frames: list[F]
    lane: Lane
    recipe: Recipe | FlcsError
    finish: Finish
    save: bool = False
    results: list[Any] = field(default_factory=list)
    """Once it is finished: for each frame, what `finish` gave, or an FlcsError."""
    replaying: bool = False
    """Whether its worker is still unpacking the frames that lead up to it."""


class Pipeline(Generic[F]):
    """An order whose worker dies is given `tries` in all."""

    def __init__(self, source: Source[F], pool: Pool, *, tries: int = 3) -> None:
        self.pool = pool
        self._source, self._tries = source, tries
        self._running: dict[Future[Any], tuple[Order[F], Slot, _Talk]] = {}
        self._finished: list[Order[F]] = []

    def close(self) -> None:
        self.pool.close()

    @property
    def running(self) -> list[Order[F]]:
        """The orders that `finished` has yet to give."""
        return [order for order, _, _ in self._running.values()] + self._finished

    def start(self, order: Order[F]) -> None:
        slot = self.pool.choose(order.lane)
        slot.load += 1
        self._advance(order, slot, self._talk(order), None)

    def finished(self, timeout: float = _TICK_S) -> list[Order[F]]:
        """Wait until an order is finished or a worker has started. Raises PoolError."""
        end = time.monotonic() + timeout
        while not self._finished:
            futures = [*self._running, *self.pool.starting]
            done = wait(futures, max(end - time.monotonic(), 0), FIRST_COMPLETED).done
            if not (answered := [future for future in self._running if future in done]):
                break
            for future in answered:
                self._advance(*self._running.pop(future), future.result())
        finished, self._finished = self._finished, []
        return finished

    def orders(self, wanted: Iterable[Wanted], finish: Callable[[F], Finish]) -> Iterator[Order[F]]:
        """Join consecutive frames that are made alike. `finish` is asked with each order's first frame."""
        order: Order[F] | None = None
        for frame, stretch, recipe in wanted:
            if order and self._continues(order, frame, stretch, recipe):
                order.frames.append(frame)
                continue
            if order:
                yield order
            order = Order([frame], Lane(stretch), recipe, finish(frame))
        if order:
            yield order

    def results(self, *lines: Iterable[Order[F]]) -> Iterator[tuple[F, Any]]:
        """Each frame with its result, in the order of its line."""
        for order in self.work(lines):
            yield from zip(order.frames, order.results, strict=True)

    def work(self, lines: Iterable[Iterable[Order[F]]]) -> Iterator[Order[F]]:
        """Do the orders, and give those of each line in turn.

        Each worker gets a line of its own while there are enough. Those that share one each unpack all of it.
        """
        unopened = map(iter, lines)
        opened: dict[Iterator[Order[F]], deque[Order[F]]] = {}
        started: list[deque[Order[F]]] = []
        more = True
        while more or any(started):
            slots = len(self.pool.slots())
            while more and len(self.running) < slots and sum(map(len, started)) < 2 * slots:
                line = next((line for line, queue in opened.items() if not queue), None)
                if not line and (line := next(unopened, None)):
                    opened[line] = deque()
                    started.append(opened[line])
                if not (line := line or min(opened, key=lambda line: len(opened[line]), default=None)):
                    more = False
                elif order := next(line, None):
                    opened[line].append(order)
                    self.start(order)
                else:
                    del opened[line]
            self.pool.adjust(waiting=more)
            self.finished()
            for queue in started:
                while queue and queue[0].results:
                    yield queue.popleft()
            started = [queue for queue in started if queue or any(queue is q for q in opened.values())]

    def _continues(self, order: Order[F], frame: F, stretch: int, recipe: Recipe | FlcsError) -> bool:
        return (
            isinstance(recipe, Recipe)
            and (order.lane.stretch, order.recipe) == (stretch, recipe)
            and len(order.frames) < recipe.run_length
            and self._source.child(order.frames[-1]) == frame
            and not self._source.link(frame).key
        )

    def _advance(self, order: Order[F], slot: Slot, talk: _Talk, answer: Any) -> None:
        try:
            self._running[slot.submit(Runner.run, talk.send(answer))] = order, slot, talk
            return
        except StopIteration as end:
            order.results = end.value
        except FlcsError as error:
            order.results = [error] * len(order.frames)
        slot.load -= 1
        self._finished.append(order)

    def _talk(self, order: Order[F]) -> _Talk:
        """Yields each run that the worker is to do for the order, and is sent its answer."""
        if isinstance(recipe := order.recipe, FlcsError):
            raise recipe
        links, wanted, first = self._window(order.frames, recipe)
        after = None if links[0].key else self._source.link(self._source.parent(first)).name
        run = partial(Run, order.lane, recipe=recipe, finish=order.finish, save=order.save)
        lead: list[Link] = []
        file, lacks, tries = None, 0, self._tries
        piece = _REPLAY_RUNS * replace(recipe, neighbours=None).run_length
        while True:
            # A long way to the frames is gone in pieces, between which other nodes' runs get their turn.
            order.replaying = len(lead) > piece and lacks < 2
            if order.replaying:
                answer = yield run(after, lead[:piece], range(piece, piece), file=file)
            else:
                shifted = range(len(lead) + wanted.start, len(lead) + wanted.stop)
                answer = yield run(after, lead + links, shifted, file=file)
            file = None
            if isinstance(answer, TaskError) and (tries := tries - 1):
                log.warning("%s Trying again.", answer)
            elif isinstance(answer, FlcsError):
                raise answer
            elif isinstance(answer, Lack) and answer.file:
                file = self._source.file(recipe)
            elif isinstance(answer, Lack):
                lacks += 1
                after, lead = self._lead(first, answer.states if lacks < 2 else frozenset())
            elif order.replaying:
                done = piece - (BEFORE if recipe.neighbours else 0)
                after, lead = lead[done - 1].name, lead[done:]
            else:
                return answer

    def _window(self, frames: list[F], recipe: Recipe) -> tuple[list[Link], range, F]:
        """The links of the frames and their neighbours, the frames' places in those, and the first frame."""
        source, (earlier, later) = self._source, recipe.neighbours or (0, 0)
        links, first, last = deque(map(source.link, frames)), frames[0], frames[-1]
        while len(links) < earlier + len(frames) and not links[0].key:
            first = source.parent(first)
            links.appendleft(source.link(first))
        wanted = range(len(links) - len(frames), len(links))
        while len(links) < wanted.stop + later and (child := source.child(last)):
            last = child
            links.append(source.link(last))
        return list(links), wanted, first

    def _lead(self, frame: F, states: frozenset[str]) -> tuple[str | None, list[Link]]:
        """The nearest of `states` before the frame, and the links since that or else since the key frame."""
        lead: list[Link] = []
        while not (lead and lead[-1].key):
            frame = self._source.parent(frame)
            if (link := self._source.link(frame)).name in states:
                return link.name, lead[::-1]
            if len(lead) >= MAX_KEY_INTERVAL:
                raise ChainError("It lies too far from its key frame. The next key frame mends the stream.")
            lead.append(link)
        return None, lead[::-1]
