"""One training run against the clock: the sampler first, then the decoder for what that sampler sends."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from flcs_model.field import FieldModel as Model
from flcs_model.model import load_model
from flcs_model.networks import Config, Decoder
from flcs_model.training.backdrop import MIN_FRAMES, BackdropTrainer
from flcs_model.training.checkpoint import Checkpoint, Progress
from flcs_model.training.decoder import DecoderTrainer
from flcs_model.training.footage import Clip, draw_clip, load_footage
from flcs_model.training.phi import learn_phi
from flcs_model.training.sampler import SamplerTrainer, untrained_sampler
from flcs_model.training.validate import Validator
from flcs_shared.console import say
from flcs_shared.errors import InputError
from flcs_shared.images import Size

log = logging.getLogger(__name__)

_SAMPLER_SHARE = 0.15  # of the time
_BACKDROP_SHARE, _BACKDROP_RATE = 0.2, 0.02
_READING_SHARE = 0.15
_CHECK_COST = 0.03  # the share of the time that validation may take


@dataclass(frozen=True)
class Recipe:
    variety: float  # the share of clips that are made to look like another camera's
    sampler_rate: float
    decoder_rate: float


FROM_SCRATCH = Recipe(variety=0.8, sampler_rate=0.004, decoder_rate=0.008)
FROM_A_MODEL = Recipe(variety=0.2, sampler_rate=0.0015, decoder_rate=0.0025)


@dataclass(frozen=True)
class Options:
    minutes: float = 10
    size: Size | None = None
    start: Path | None = None  # the model to improve; the starter by default
    scratch: bool = False
    keep_sampler: bool = False
    backdrop: bool = True
    rate: float | None = None  # also train for unquantised measurements at this rate
    seed: int = 0
    device: str | None = None


@dataclass(frozen=True)
class Result:
    """On the validation frames at the default quality, before and after."""

    bytes: tuple[float, float]
    psnr: tuple[float, float]
    new_sampler: bool
    interrupted: bool


def train(folders: Sequence[Path], out: Path, options: Options, started: float | None = None) -> Result:
    """Write the best model to `out` within `options.minutes` of `started`, a time.monotonic() reading."""
    if not (math.isfinite(options.minutes) and options.minutes > 0):
        raise InputError(f"--minutes must be more than 0, not {options.minutes:g}.")
    if options.rate is not None and not 0 < options.rate <= 1:
        raise InputError(f"--rate must be above 0 and at most 1, not {options.rate:g}.")
    if options.scratch and (options.start or options.keep_sampler):
        raise InputError("--scratch starts from nothing, so it cannot go with --from or --keep-sampler.")
    return _Run(folders, Checkpoint(out), options, started or time.monotonic()).finish()


class _Run:
    def __init__(self, folders: Sequence[Path], files: Checkpoint, options: Options, started: float) -> None:
        self._files, self._options = files, options
        model, self._progress = _starting_point(files, options)
        seconds = 60 * options.minutes * (1 - self._done)
        self._end, self._steps = started + seconds, 0
        footage = load_footage(folders, options.size, seconds=_READING_SHARE * seconds)
        self._recipe = FROM_SCRATCH if options.scratch else FROM_A_MODEL
        # A backdrop is one camera's scene.
        site = options.backdrop and not options.scratch and len(footage.training) == 1
        self._scene = footage.training[0] if site and len(footage.training[0]) >= MIN_FRAMES else None
        if site and not self._scene:
            say(f"No backdrop: it needs {MIN_FRAMES} frames to train on, not {len(footage.training[0])}.")
        self._decoder_end = 1 - _BACKDROP_SHARE if self._scene else 1
        self._rng = np.random.default_rng([options.seed, round(self._done * 1e6)])
        torch.manual_seed(options.seed)
        self._clips: Iterator[Clip] = (
            draw_clip(footage.training, self._rng, self._recipe.variety) for _ in itertools.count()
        )
        if model is None:
            phi = learn_phi(self._clips, min(round(40 * options.minutes), 300))
            model = Model(untrained_sampler(phi), Decoder(Config()), options.device)
        if options.rate is not None:
            model.rows_at(options.rate)
        self._model, self._validator = model, Validator(footage.validation)
        self._best_score, self._check_seconds = -math.inf, 0.0
        self._save(model)  # first, so that a run killed at any moment resumes
        best = load_model(files.out, options.device) if files.out.exists() else model
        self._check(best if options.backdrop else Model(best.sampler, best.decoder, options.device))
        self._first = self._best

    @property
    def _done(self) -> float:
        return self._progress.done

    def finish(self) -> Result:
        interrupted = False
        try:
            if self._progress.train_sampler and self._done < _SAMPLER_SHARE:
                self._train_sampler()
            if self._done < self._decoder_end:
                self._train_decoder()
            if self._scene:
                trainer = BackdropTrainer(self._model, self._scene, self._rng)
                self._phase("backdrop", (self._done, 1), trainer.step, _BACKDROP_RATE, trainer.model)
            if not self._steps:
                raise InputError("Starting up left no time to train. Run it again with a larger --minutes.")
            self._files.path.unlink(missing_ok=True)
        except KeyboardInterrupt:
            interrupted = True
        (before, old, _), (after, new, last_id) = self._first, self._best
        return Result((before, after), (old, new), last_id != self._progress.first_sampler, interrupted)

    def _train_sampler(self) -> None:
        start = self._model
        trainer = SamplerTrainer(start.sampler, self._clips, self._rng)

        def current() -> Model:
            return Model(trainer.sampler, start.decoder, self._options.device)

        self._phase("sampler", (0, _SAMPLER_SHARE), trainer.step, self._recipe.sampler_rate, current)

    def _train_decoder(self) -> None:
        rate = self._options.rate
        share = 0.03 if rate is None else 0.5
        trainer = DecoderTrainer(self._model, self._clips, self._rng, exact_share=share, exact_rate=rate)
        span = (_SAMPLER_SHARE if self._progress.train_sampler else 0, self._decoder_end)
        self._phase("decoder", span, trainer.step, self._recipe.decoder_rate, trainer.model)

    def _phase(
        self,
        name: str,
        span: tuple[float, float],
        step: Callable[[float], None],
        rate: float,
        current: Callable[[], Model],
    ) -> None:
        """Step through this span of the run, with a learning rate that falls to zero at its end."""
        begun, done = time.monotonic(), self._done
        seconds = max(self._end - begun - 1.5 * self._check_seconds - 2, 1e-9) / (1 - done)  # for a whole run
        checked = said = begun
        try:
            while self._done < span[1] and seconds > 1e-6:
                left = min((span[1] - self._done) / (span[1] - span[0]), 1)
                step(rate * min(1.25 * left + 0.01, 1))
                now = time.monotonic()
                self._steps += 1
                self._progress.done = min(done + (now - begun) / seconds, span[1])
                if now - checked > max(self._check_seconds / _CHECK_COST, 30) and left > 0.1:
                    self._check(current())
                    self._save(current())
                    checked = now
                if now - said > 10:
                    size, psnr, _ = self._best
                    say(
                        f"Training the {name}: {self._done:.0%}, {max(self._end - now, 0):.0f} s left. "
                        f"Best on later frames: {size:,.0f} B a frame at {psnr:.2f} dB"
                    )
                    said = now
            self._check(current())
        finally:
            self._model = current()
            if self._done < 1:
                self._save(self._model)

    def _save(self, model: Model) -> None:
        self._files.save(model, self._progress)

    def _check(self, model: Model) -> None:
        """Keep the model if it is the best so far."""
        begun = time.monotonic()
        score = self._validator.score(model)
        log.debug("%.0f%%: %.0f B at %.3f dB", 100 * self._done, self._validator.bytes, self._validator.psnr)
        if score > self._best_score or (self._options.rate is not None and self._done >= 1):
            self._files.save_best(model)
            self._best_score, self._best = (
                score,
                (self._validator.bytes, self._validator.psnr, model.sampler.id),
            )
        self._check_seconds = max(self._check_seconds * 0.9, time.monotonic() - begun)


def _starting_point(files: Checkpoint, options: Options) -> tuple[Model | None, Progress]:
    """A new run from scratch has no model yet."""
    flags = ["--scratch"] * options.scratch + ["--keep-sampler"] * options.keep_sampler
    request = " ".join(flags + [f"--from {options.start}"] * bool(options.start))
    if files.path.exists():
        model, progress = files.load(options.device)
        if progress.request != request:
            raise InputError(
                f"{files.path} is from a run with {progress.request or 'the default start'}. "
                "Repeat that to resume it, or choose another --out."
            )
        say(f"Resuming the interrupted run from {progress.done:.0%}.")
        return model, progress
    if files.out.exists():
        if options.scratch or options.start:
            raise InputError(f"{files.out} exists, and packets may need it. Choose another --out.")
        model = load_model(files.out, options.device)
        say(f"Improving {files.out}. Its sampler stays, so its nodes and packets keep working.")
        return model, Progress(request, model.sampler.id, train_sampler=False)
    if options.scratch:
        return None, Progress(request, "", train_sampler=True)
    model = load_model(options.start, options.device)
    return model, Progress(request, model.sampler.id, train_sampler=not options.keep_sampler)
