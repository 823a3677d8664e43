"""Cross-validation: which method and which of its settings suit these examples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from flcs_model.classify import splits
from flcs_model.classify.arrays import Indices, Matrix
from flcs_model.classify.calibration import Calibration
from flcs_model.classify.methods import METHODS, WHITENING, Setting
from flcs_model.classify.projection import Projection
from flcs_shared.console import progress

_FEW = 500  # Up to this many examples get five folds, and more get three.
_LOSS_WEIGHT = 0.2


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
        for train, held in splits.folds(targets, 5 if len(rows) <= _FEW else 3, seed):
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
