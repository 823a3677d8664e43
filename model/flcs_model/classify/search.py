"""Cross-validation: the methods and settings that it tries, and which of them suit these examples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from flcs_model.classify import samples
from flcs_model.classify.estimators import (
    CRC,
    LLC,
    SRC,
    Estimator,
    LinearSVM,
    RbfSVM,
    SelfSupervisedSparseCoding,
)
from flcs_model.classify.features import Projection
from flcs_model.classify.samples import Indices, Matrix, progress

WHITENING = (0.0, 0.5, 1.0)

_FEW = 500  # Up to this many examples get five folds, and more get three.
_LOSS_WEIGHT = 0.2


@dataclass(frozen=True)
class Calibration:
    """Scores to confidence, and to "unknown", by what held-out examples scored."""

    sharpness: float
    loss: float
    """The held-out examples' cross-entropy."""
    percentiles: list[float]
    """Of their best scores, from 0 to 100."""

    @classmethod
    def fit(cls, scores: Matrix, targets: Indices) -> Self:
        """As in Platt scaling, labels are doubted a little, or a few right answers would give certainty."""
        doubt = 1 / (len(scores) + 2)
        truth = np.full(scores.shape, doubt / (scores.shape[1] - 1))
        truth[np.arange(len(scores)), targets] = 1 - doubt

        def loss(exponent: float) -> float:
            return -float((truth * log_softmax(scores * np.exp(exponent), axis=1)).sum()) / len(scores)

        best = minimize_scalar(loss, bounds=(-8, 8), method="bounded", options={"xatol": 0.02})
        percentiles = np.percentile(scores.max(axis=1), range(101)).tolist()
        return cls(float(np.exp(best.x)), float(best.fun), percentiles)

    def confidence(self, scores: Matrix) -> Matrix:
        chances: Matrix = softmax(scores * self.sharpness, axis=1)
        return chances

    def floor(self, share: float) -> float:
        """The best score that this share of the held-out examples fell below."""
        return float(np.interp(100 * share, range(101), self.percentiles)) if share else -np.inf


class Method(NamedTuple):
    """The first of `grid` is the one at which whitening is chosen. A method that `follows` another takes
    that one's whitening and parameters, and adds its own. `most` is a limit on the training samples."""

    estimator: type[Estimator]
    grid: Sequence[Mapping[str, Any]]
    follows: str | None = None
    most: int = 10_000


METHODS = {
    "linear-svm": Method(LinearSVM, [{"C": c} for c in (3.0, 0.3, 30.0)], most=10**6),
    "rbf-svm": Method(RbfSVM, [{"gamma": gamma} for gamma in (0.5, 0.2, 1.5)]),
    "crc": Method(CRC, [{"c": c} for c in (0.3, 0.01, 3.0)]),
    "llc": Method(LLC, [{"neighbours": count} for count in (20, 5, 60)]),
    "src": Method(SRC, [{"eta": eta} for eta in (0.01, 0.001, 0.1)]),
    "self-supervised": Method(SelfSupervisedSparseCoding, [{}], follows="src"),
    "self-supervised-neighbours": Method(
        SelfSupervisedSparseCoding, [{"graph": "neighbours", "xi": 0.3}], follows="src"
    ),
    "self-supervised-discriminant": Method(
        SelfSupervisedSparseCoding, [{"graph": "discriminant", "xi": 2.0}], follows="src"
    ),
}


@dataclass(frozen=True)
class Setting:
    method: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    whiten: float = 0.5

    def estimator(self) -> Estimator:
        return METHODS[self.method].estimator(**self.parameters)

    def __str__(self) -> str:
        numbers = {name: value for name, value in self.parameters.items() if not isinstance(value, str)}
        listed = ", ".join(
            f"{name} {value:g}" for name, value in (numbers | {"whitening": self.whiten}).items()
        )
        return f"{self.method} ({listed})"


@dataclass(frozen=True)
class Trial:
    setting: Setting
    accuracy: float
    held_out: int
    calibration: Calibration

    @property
    def cost(self) -> float:
        """A count of errors among a few examples is noisy and often tied, so their confidence counts too."""
        return 1 - self.accuracy + _LOSS_WEIGHT * self.calibration.loss


class Search:
    """Each fold has its own PCA. Some class must have two examples."""

    def __init__(
        self, rows: Matrix, targets: Indices, dimensions: int, *, standardise: bool = False, seed: int = 0
    ) -> None:
        self._targets = targets
        self._folds = []
        self._best: dict[str, Trial] = {}
        for train, held in samples.folds(targets, 5 if len(rows) <= _FEW else 3, seed):
            projection = Projection.fit(rows[train], dimensions, standardise=standardise)
            self._folds.append((train, held, projection, projection.components(rows)))

    def rank(self, methods: Iterable[str]) -> list[Trial]:
        """Each method's best trial, best first."""
        return _by_cost(map(self.tune, progress(list(methods), "Trying methods")))

    def choose(self, name: str) -> Setting:
        """A method's best setting, with no trial where it has only one."""
        settings = self.settings(name)
        return settings[0] if METHODS[name].follows and len(settings) == 1 else self.tune(name).setting

    def tune(self, name: str) -> Trial:
        if name not in self._best:
            first, *others = self.settings(name)
            whitenings = [first.whiten] if METHODS[name].follows else WHITENING
            best = _by_cost(self.trial(Setting(name, first.parameters, power)) for power in whitenings)[0]
            rest = (self.trial(Setting(name, other.parameters, best.setting.whiten)) for other in others)
            self._best[name] = _by_cost([best, *rest])[0]
        return self._best[name]

    def settings(self, name: str) -> list[Setting]:
        method = METHODS[name]
        start = self.tune(method.follows).setting if method.follows else Setting(name)
        return [Setting(name, {**start.parameters, **own}, start.whiten) for own in method.grid]

    def trial(self, setting: Setting) -> Trial:
        parts = []
        for train, held, projection, components in self._folds:
            rows = projection.whitened(setting.whiten).finish(components)
            parts.append(setting.estimator().held_out_scores(rows[train], self._targets[train], rows[held]))
        scores = np.concatenate(parts).astype(np.float64)
        truth = np.concatenate([self._targets[held] for _, held, _, _ in self._folds])
        accuracy = float((scores.argmax(axis=1) == truth).mean())
        return Trial(setting, accuracy, len(truth), Calibration.fit(scores, truth))


def _by_cost(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: trial.cost)
