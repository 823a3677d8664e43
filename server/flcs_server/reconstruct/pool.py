"""The workers that do runs: how they are started when there is work, chosen, replaced and let go."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from flcs_shared.errors import FlcsError, InputError
from flcs_shared.extras import require

log = logging.getLogger(__name__)

_START_TRIES = 3
_GROW_AFTER_S = 1
_ALONE_S = 4  # A worker takes a second or two to start, so a job that is shorter than this gains nothing.
_GROWTH = 4
_IDLE_S = 120
_KEPT = 2  # one for second passes, and one that is free for first pictures
_LANES = 100_000


class PoolError(FlcsError):
    """No worker can be had. No frame is to blame."""


class TaskError(FlcsError):
    """A run failed, or its worker died. One of its frames may be to blame."""


class Hello(NamedTuple):
    """What a worker says once it is ready."""

    host: str
    device: str
    most: int | None  # how many workers the machine's GPUs have room for


class Channel(Protocol):
    """The way to one worker. It is used by one thread at a time, apart from `close`."""

    def open(self) -> Hello:
        """Start the worker. Raises TaskError if it dies."""

    def alive(self) -> bool: ...

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `attempt` gives in the worker. Raises TaskError if that dies."""

    def close(self) -> None: ...


def attempt(runner: object, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with the worker's Runner first. An error is returned, to be raised in the parent."""
    try:
        return function(runner, *arguments)
    except FlcsError as error:
        return error
    except Exception as error:
        log.debug("Raised here:", exc_info=True)
        return TaskError(f"Reconstruction failed: {error!r}")


class Slot:
    """A place for work. This one does it at once, in the caller's process."""

    def __init__(self, runner: Any = None) -> None:
        self.runner = runner
        self.host = ""
        self.load = 0  # the orders that it has
        self.used = time.monotonic()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(attempt(self.runner, function, *arguments))
        return done


class _Worker(Slot):
    """A thread waits for each worker, and starts it again if it has died."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._closed = channel, False
        self._thread = ThreadPoolExecutor(1)
        self.started = self._thread.submit(self._open)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._thread.submit(self._call, function, *arguments)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._channel.close()

    def _open(self) -> Hello:
        cause = None
        for _ in range(_START_TRIES):
            try:
                if not self._closed:
                    hello = self._channel.open()
                    self.host = hello.host
                    return hello
            except TaskError as error:
                cause = error
            finally:
                if self._closed:
                    self._channel.close()
        raise PoolError(f"A worker cannot start. {cause} Check the free memory.")

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._channel.alive():
            self._open()
        try:
            return self._channel.call(function, *arguments)
        except TaskError as error:
            return error


class Pool:
    """Up to `size` workers, and `spare` more, from `channel`, which is given each one's number.

    With `here`, work is done in this process until there has been enough of it to be worth their start.
    """

    def __init__(
        self, channel: Callable[[int], Channel], size: int, *, spare: int = 0, here: Slot | None = None
    ) -> None:
        self.size, self.here = size, here
        self._channel, self.spare = channel, spare
        self._ready: list[_Worker] = []
        self._starting: list[_Worker] = []
        self._numbers = 0
        self._lanes: OrderedDict[Hashable, Slot] = OrderedDict()
        self._waiting_since: float | None = None
        self.device: str | None = None
        """What the workers use, once one has started."""
        if not here:
            self._start(1)

    def close(self) -> None:
        for worker in (*self._ready, *self._starting):
            worker.close()

    @property
    def starting(self) -> list[Future[Any]]:
        return [worker.started for worker in self._starting]

    def slots(self) -> list[Slot]:
        """Those that are ready. Raises PoolError."""
        for worker in [worker for worker in self._starting if worker.started.done()]:
            hello = worker.started.result()
            self._starting.remove(worker)
            self._ready.append(worker)
            self.device, self.size = hello.device, min(self.size, hello.most or self.size)
        return list(self._ready) or ([self.here] if self.here else [])

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Wait for a worker to do one thing."""
        result = (self.slots() or self._starting)[0].submit(function, *arguments).result()
        if isinstance(result, FlcsError):
            raise result
        return result

    def choose(self, lane: Hashable) -> Slot:
        """The idlest worker of the machine with the lane's state, and of equals the last to have it."""
        slots, last = self.slots(), self._lanes.pop(lane, None)
        near = [slot for slot in slots if last and slot.host == last.host]
        slot = min(near or slots, key=lambda slot: (slot.load, slot is not last))
        self._lanes[lane], slot.used = slot, time.monotonic()
        if len(self._lanes) > _LANES:
            self._lanes.popitem(last=False)
        return slot

    def adjust(self, *, waiting: bool, spare: bool = False) -> None:
        """Start more workers if work has been `waiting` for a while, and let go of idle ones."""
        now, count = time.monotonic(), len(self._ready)
        if not waiting:
            self._waiting_since = None
            if count > _KEPT and not self._ready[-1].load and now - self._ready[-1].used > _IDLE_S:
                self._ready.pop().close()
        elif self._waiting_since is None or self._starting:
            self._waiting_since = now
        elif now - self._waiting_since > (_GROW_AFTER_S if count else _ALONE_S) and (count or self.size > 1):
            self._start(min(_GROWTH * (count or 1), self.size + self.spare * spare) - count)

    def _start(self, count: int) -> None:
        for _ in range(count):
            self._starting.append(_Worker(self._channel(self._numbers)))
            self._numbers += 1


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
