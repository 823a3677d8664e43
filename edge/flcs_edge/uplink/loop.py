"""Keeps the outbox draining in the background: connects, retries, backs off and says what is wrong."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from flcs_edge.errors import OverBudgetError, RefusedError, UndeliveredError
from flcs_edge.outbox.queue import Outbox
from flcs_edge.uplink.health import Reporter
from flcs_edge.uplink.one_way import OneWaySender
from flcs_edge.uplink.transport import Transport
from flcs_edge.uplink.two_way import Sender
from flcs_shared.errors import FlcsError
from flcs_shared.mqtt.broker import BrokerError, LoginError
from flcs_shared.storage.sqlite import StorageError

log = logging.getLogger(__name__)

_MIN_DELAY_S, _MAX_DELAY_S = 0.25, 300
_REPEAT_S = 3600


class IdleTask(Protocol):
    """Work for the link that waits until every frame has been acknowledged."""

    def due(self) -> bool: ...

    def run(self, transport: Transport) -> None:
        """One short exchange, after which a new frame goes first."""


class Uplink:
    """Use it as a context manager. With `attempts`, it gives up after that many that got nowhere."""

    def __init__(
        self,
        outbox: Outbox,
        sender: Sender | OneWaySender,
        reporter: Reporter,
        connect: Callable[[], Transport],
        *,
        attempts: int | None = None,
        idle_tasks: Sequence[IdleTask] = (),
    ) -> None:
        self._outbox = outbox
        self._sender = sender
        self._reporter = reporter
        self._connect = connect
        self._attempts = attempts
        self._idle_tasks = idle_tasks
        self._transport: Transport | None = None
        self._greeted = False
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._busy = False
        self._nudges = 0
        self._fatal: BaseException | None = None
        self._failures = 0
        self._failing_since = 0.0
        self._said: dict[str, float] = {}
        self._acknowledged_at = -float("inf")
        self.problem: FlcsError | None = None

    def __enter__(self) -> "Uplink":
        threading.Thread(target=self._run, name="uplink", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self.nudge()
        self._hang_up()
        if self._attempts:
            with suppress(StorageError):
                self._sender.stop()

    def check(self) -> None:
        """Raise whatever has ended the uplink's thread."""
        if self._fatal is not None:
            raise self._fatal

    def nudge(self) -> None:
        """Say that there may be something to send."""
        with self._changed:
            self._busy = True
            self._nudges += 1
            self._changed.notify_all()

    def flush(self) -> None:
        """Return once the server has acknowledged everything. Raises if the uplink has given up."""
        self.nudge()
        self.wait_until(lambda: not self._busy)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Test `condition` after each exchange with the server."""
        with self._changed:
            self._changed.wait_for(lambda: self._fatal is not None or condition())
        self.check()

    def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                with self._changed:
                    self._changed.wait_for(lambda: self._busy)
                    nudges = self._nudges
                idle = not self._stopping.is_set() and self._attempt()
                with self._changed:
                    self._busy = not idle or nudges != self._nudges
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._fatal = error
                self._changed.notify_all()
        finally:
            self._hang_up()

    def _attempt(self) -> bool:
        """Do one exchange. Returns whether there was nothing left to do."""
        advances = self._sender.advances
        try:
            backlog = self._sender.backlog()
            if backlog is None and not self._reporter.due():
                return not self._run_task()
            if backlog:
                self._sender.check_budget(backlog)
            transport = self._ready_transport()
            if backlog:
                self._sender.advance(transport, backlog)
            if self._sender.advances != advances:
                self._succeeded()
            if (backlog is None or self._sender.advances != advances) and self._reporter.due():
                self._reporter.report(lambda packet: self._sender.send_aside(transport, packet))
                self._recovered()
        except FlcsError as error:
            if self._sender.advances != advances:  # A modem took some messages before it refused one.
                self._failures = 0
            if not self._stopping.is_set():
                self._failed(error)
        return False

    def _run_task(self) -> bool:
        """Returns whether one ran. A node that is about to sleep neither connects nor tries again for one."""
        if self._attempts and not self._greeted:
            return False
        for task in self._idle_tasks:
            try:
                if task.due():
                    task.run(self._ready_transport())
                    self._recovered()
                    return True
            except OverBudgetError:
                pass
            except FlcsError as error:
                if not (self._attempts or isinstance(error, StorageError)):
                    raise
                if not self._stopping.is_set():
                    log.warning("Audits or a download wait for the next frame. %s", error)
                if not isinstance(error, StorageError):
                    break
        return False

    def _ready_transport(self) -> Transport:
        if self._transport is not None:
            try:
                while self._transport.receive(0):
                    pass
            except BrokerError:
                self._hang_up()
        transport = self._transport = self._transport or self._connect()
        if not self._greeted:
            self._sender.start(transport)
            self._greeted = True
        return transport

    def _succeeded(self) -> None:
        if self._sender.acknowledged and time.monotonic() - self._acknowledged_at > 10:
            self._outbox.save_notes({"acknowledged": time.time()})
            self._acknowledged_at = time.monotonic()
        self._recovered()

    def _recovered(self) -> None:
        if self._said:
            log.info("Frames are going out again.")
        if self._outbox.note("problem"):
            self._outbox.save_notes({"problem": None})
        self.problem, self._failures, self._said = None, 0, {}

    def _failed(self, error: FlcsError) -> None:
        now = time.monotonic()
        self._greeted = False
        if isinstance(error, BrokerError):
            self._hang_up()
        self._failing_since = self._failing_since if self._failures else now
        self._failures += 1
        self.problem = problem = self._in_context(error)
        message = str(problem)
        news = now - self._said.get(message, -float("inf")) > _REPEAT_S
        if news:
            with suppress(StorageError):
                self._outbox.save_notes({"problem": str(error)})
        hopeless = isinstance(problem, RefusedError) or isinstance(error, OverBudgetError | StorageError)
        if self._attempts and (hopeless or self._failures >= self._attempts):
            raise problem
        if news and not self._attempts:
            self._said[message] = now
            log.log(
                logging.WARNING if self._acknowledged_at > -float("inf") else logging.ERROR, "%s", message
            )
        delay = max((now - self._failing_since) / 4, _MIN_DELAY_S * min(self._failures, 4))
        self._stopping.wait(min(delay, _MAX_DELAY_S) * random.uniform(0.8, 1))

    def _in_context(self, error: FlcsError) -> FlcsError:
        if isinstance(error, StorageError | OverBudgetError):
            return error
        message = str(error)
        with suppress(StorageError):
            if isinstance(self._sender, Sender) and self._outbox.note("acknowledged") is None:
                message = f"NO FRAME OF THIS NODE HAS EVER BEEN ACKNOWLEDGED. {message}"
        if isinstance(error, BrokerError):
            message += " Frames stay in the outbox."
        return (RefusedError if isinstance(error, LoginError | RefusedError) else UndeliveredError)(message)

    def _hang_up(self) -> None:
        transport, self._transport, self._greeted = self._transport, None, False
        if transport is not None:
            transport.close()
