"""What the estimators share: scikit-learn's conventions, known edges, and the answer "unknown"."""

from abc import ABCMeta, abstractmethod
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from flcs_model.classify.arrays import Indices, Labels, Matrix, unit
from flcs_model.classify.graphs import Graph, known_graph
from flcs_model.classify.solvers import Convergence

UNKNOWN = "unknown"

_FLOATS = (np.float32, np.float64)
_COUNTS = ("batch_size", "neighbours", "max_rounds")
_POSITIVE = ("eta", "lam", "C", "c", "gamma")
_NOT_NEGATIVE = ("xi", "beta", "tol")


@dataclass
class Verdict:
    """`scores` and `residuals` are [sample, class], and `codes` [sample, atom]. Each batch adds a report."""

    scores: Matrix
    residuals: Matrix | None = None
    codes: Matrix | None = None
    coding: list[Convergence] = field(default_factory=list)
    graph: list[Convergence] = field(default_factory=list)

    @property
    def converged(self) -> bool:
        return all(report.converged for report in (*self.coding, *self.graph))


class Estimator(ClassifierMixin, BaseEstimator, metaclass=ABCMeta):  # type: ignore[misc]
    """Rows are scaled to unit length. A sample whose best score is under `min_score` is answered with
    "unknown" or, if the classes are numbers, with -1 or a number below them all."""

    min_score: float | None

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        self.check_parameters()
        rows, labels = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(labels)
        self._learn(rows, labels)
        return self

    def held_out_scores(self, rows: Matrix, targets: Indices, held: Matrix) -> Matrix:
        """`fit` and `explain` without the checks of their input, which cost more than a small fold does."""
        self._learn(rows, targets)
        return self._explain(unit(held), Graph((len(held), len(held)))).scores

    def explain(self, X: ArrayLike, edges: ArrayLike | None = None) -> Verdict:
        """`edges` are rows (i, j) or (i, j, weight) that join rows of X which are known to be alike."""
        rows = self._rows(X)
        return self._explain(rows, known_graph(edges, len(rows)))

    def predict(self, X: ArrayLike, edges: ArrayLike | None = None) -> Labels:
        scores = self.explain(X, edges).scores
        labels: Labels = self.classes_[scores.argmax(axis=1)]
        if self.min_score is None:
            return labels
        unknown = UNKNOWN if labels.dtype.kind in "OSU" else np.int64(min(int(self.classes_[0]), 0) - 1)
        return np.where(scores.max(axis=1) < self.min_score, unknown, labels)

    def decision_function(self, X: ArrayLike, edges: ArrayLike | None = None) -> Matrix:
        scores = self.explain(X, edges).scores
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def check_parameters(self) -> None:
        for name, value in self.get_params().items():
            number = isinstance(value, Real) and bool(np.isfinite(float(value)))
            if name in _COUNTS and not (isinstance(value, Integral) and int(value) > 0):
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
            if name in _POSITIVE and not (number and value > 0) and (name, value) != ("lam", None):
                raise ValueError(f"{name} must be a number above 0, not {value!r}")
            if name in _NOT_NEGATIVE and not (number and value >= 0):
                raise ValueError(f"{name} must be a number, 0 or more, not {value!r}")

    def _learn(self, rows: Matrix, labels: Labels) -> None:
        self.classes_, targets = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds only one class, and a classifier needs two or more")
        self._fit(unit(rows), targets)

    def _rows(self, X: ArrayLike) -> Matrix:
        check_is_fitted(self)
        return unit(validate_data(self, X, dtype=_FLOATS, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on the checks' two features, of which unit length leaves one
        return tags

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The arrays that `restore` needs."""

    @abstractmethod
    def restore(self, state: dict[str, Any], classes: int) -> Self:
        """Become what `fit` made, with the classes 0 to `classes` - 1."""

    @abstractmethod
    def _fit(self, rows: Matrix, targets: Indices) -> None: ...

    @abstractmethod
    def _explain(self, rows: Matrix, known: Graph) -> Verdict: ...
