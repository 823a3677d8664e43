"""The loop that trains both presets: its budget, progress lines, validation, checkpoints and Ctrl-C."""

import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from flcs_model.load import load_model, model_from_bytes
from flcs_model.model import MAX_MODEL_BYTES, Model
from flcs_model.training.options import Options
from flcs_shared.errors import InputError, ModelError
from flcs_shared.storage import npz
from flcs_shared.storage.files import write_private, write_whole
from flcs_shared.terminal.console import say

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Model)
Judged = TypeVar("Judged", bound=Model, contravariant=True)

_READING_SHARE = 0.15  # of the time
_CHECK_COST = 0.03  # the share of the time that validation and saving may take


@dataclass
class Progress:
    request: str  # the options that say where the run starts, which a resumed run must repeat
    first_sampler: str  # the id that the run started with
    train_sampler: bool
    done: float = 0  # the share of the run
    cpu_seconds: float = 0


class Checkpoint:
    """A run's files: the best model so far, and beside it what an interrupted run resumes from."""

    def __init__(self, out: Path) -> None:
        if out.is_dir() or not out.parent.is_dir():
            raise InputError(
                f"Cannot write the model to {out}. Give `out` a file name in a folder that exists.", "out"
            )
        self.out = out
        self.path = out.with_name(f"{out.name}.resume")

    def save_best(self, model: Model) -> None:
        write_whole(self.out, model.to_bytes(), 0o644)

    def save(self, model: Model, progress: Progress) -> None:
        parts = {"model": model.to_bytes(), "progress": json.dumps(asdict(progress)).encode()}
        write_private(self.path, npz.pack({name: np.frombuffer(part, "u1") for name, part in parts.items()}))

    def load(self, device: str | None) -> tuple[Model, Progress]:
        try:
            data = npz.read_file(self.path, limit=MAX_MODEL_BYTES, what="checkpoint")
            arrays = npz.unpack(data, limit=MAX_MODEL_BYTES, what="checkpoint")
            progress = Progress(**json.loads(arrays["progress"].tobytes()))
            return model_from_bytes(arrays["model"].tobytes(), device), progress
        except (ModelError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.path} is damaged. Delete it to carry on from {self.out.name}."
            ) from error


class Judge(Protocol[Judged]):
    """Scores models on images that training never sees. `psnr` is the last model's."""

    psnr: float

    def score(self, model: Judged) -> float:
        """Higher is better."""

    def summary(self) -> str: ...


@dataclass(frozen=True)
class Result:
    """Pairs are on the validation images, before and after."""

    psnr: tuple[float, float]
    summary: tuple[str, str]
    new_sampler: bool
    interrupted: bool
    cpu_seconds: float  # in training steps, those before an interruption included


@dataclass(frozen=True)
class _Best:
    psnr: float
    summary: str
    sampler_id: str


class Loop(Generic[M]):
    """`origin` is the model that the run resumes, improves or starts `--from`, if any."""

    def __init__(self, kind: type[M], files: Checkpoint, options: Options, started: float) -> None:
        self._kind, self._files, self._options = kind, files, options
        self.resumed = files.path.exists()
        self.origin, self.progress = self._starting_point()
        self._total = options.paper.steps if options.paper else None
        seconds = math.inf if self._total else 60 * options.minutes * (1 - self.done)
        self.reading_seconds, self._end = _READING_SHARE * seconds, started + seconds
        self.rng = np.random.default_rng([options.seed, round(self.done * 1e6)])
        torch.manual_seed(options.seed + round(self.done * 1e6))
        self._steps, self._best_score, self._check_seconds = 0, -math.inf, 0.0

    @property
    def done(self) -> float:
        return self.progress.done

    def load_best(self) -> M | None:
        out = self._files.out
        return self._own(load_model(out, self._options.device), out) if out.exists() else None

    def run(self, model: M, best: M, judge: Judge[M], phases: Callable[[], None], *, last: bool) -> Result:
        """Call `phases`, which trains `self.model`. With `last`, the final model is kept, best or not."""
        self.model, self._judge, self._keep_last = model, judge, last
        self._files.save(model, self.progress)  # first, so that a run killed at any moment resumes
        self._check(best)
        first, interrupted = self._best, False
        try:
            phases()
            if not self._steps:
                raise InputError(
                    "Starting up left no time to train. Run it again with a larger `minutes`.", "minutes"
                )
            self._files.path.unlink(missing_ok=True)
        except KeyboardInterrupt:
            interrupted = True
        kept = self._best
        return Result(
            (first.psnr, kept.psnr),
            (first.summary, kept.summary),
            kept.sampler_id != self.progress.first_sampler,
            interrupted,
            self.progress.cpu_seconds,
        )

    def phase(
        self, name: str, span: tuple[float, float], step: Callable[[float], None], current: Callable[[], M]
    ) -> None:
        """Step through this span of the run. `step` is told the share of the span that is left."""
        begun, done = time.monotonic(), self.done
        seconds = max(self._end - begun - 1.5 * self._check_seconds - 2, 1e-9) / (1 - done)  # for a whole run
        checked = said = begun
        try:
            while self.done < span[1] and seconds > 1e-6:
                left, cpu = min((span[1] - self.done) / (span[1] - span[0]), 1), time.process_time()
                step(left)
                now = time.monotonic()
                self._steps += 1
                self.progress.cpu_seconds += time.process_time() - cpu
                if self._total:
                    self.progress.done = min(round(self.done * self._total + 1) / self._total, span[1])
                else:
                    self.progress.done = min(done + (now - begun) / seconds, span[1])
                if now - checked > max(self._check_seconds / _CHECK_COST, 30) and left > 0.1:
                    self._check(model := current())
                    self._files.save(model, self.progress)
                    checked = now
                if now - said > 10:
                    remaining = (now - begun) / (self.done - done) * (1 - self.done)
                    best = self._best.summary
                    say(f"Training the {name}: {self.done:.0%}, {remaining:.0f} s left. Best: {best}")
                    said = now
            self._check(current())
        finally:
            self.model = current()
            if self.done < 1:
                self._files.save(self.model, self.progress)

    def _check(self, model: M) -> None:
        """Keep the model if it is the best so far."""
        begun, judge = time.monotonic(), self._judge
        score = judge.score(model)
        log.debug("%.0f%%: %s", 100 * self.done, judge.summary())
        if score > self._best_score or (self._keep_last and self.done >= 1):
            self._files.save_best(model)
            self._best_score, self._best = score, _Best(judge.psnr, judge.summary(), model.sampler.id)
        self._check_seconds = max(self._check_seconds * 0.9, time.monotonic() - begun)

    def _starting_point(self) -> tuple[M | None, Progress]:
        files, options, request = self._files, self._options, self._options.request
        if self.resumed:
            model, progress = files.load(options.device)
            if progress.request != request:
                raise InputError(
                    f"{files.path} is from a run with {progress.request or 'the default start'}. "
                    "Repeat that to resume it, or choose another `out`.",
                    "out",
                )
            say(f"Resuming the interrupted run from {progress.done:.0%}.")
            return self._own(model, files.path), progress
        if files.out.exists() and (options.scratch or options.start):
            raise InputError(f"{files.out} exists, and packets may need it. Choose another `out`.", "out")
        if best := self.load_best():
            say(f"Improving {files.out}. Its sampler stays, so its nodes and packets keep working.")
            return best, Progress(request, best.sampler.id, train_sampler=False)
        if not options.start and (options.scratch or options.paper):
            return None, Progress(request, "", train_sampler=not options.keep_sampler)
        if not options.start and isinstance(options.in_use, self._kind):
            say(f"Starting from model {options.in_use.id}, which is in use.")
            start = options.in_use
        else:
            start = self._own(load_model(options.start, options.device), options.start)
        return start, Progress(request, start.sampler.id, train_sampler=not options.keep_sampler)

    def _own(self, model: Model, path: object) -> M:
        if not isinstance(model, self._kind):
            raise InputError(
                f"{path} is a {model.preset} model. Give `preset` {model.preset}, or another file.", "preset"
            )
        return model
