"""Support vector machines, one class against the rest: trained by scikit-learn, and kept as arrays."""

import warnings
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, LinearSVC

from flcs_model.classify.arrays import Indices, Matrix
from flcs_model.classify.base import Estimator, Verdict
from flcs_model.classify.graphs import Graph, smooth

_BATCH = 1000


class Machine(Estimator):
    """Scores are `_inputs(rows) @ weights_ + bias_`."""

    weights_: Matrix
    bias_: Matrix

    def state(self) -> dict[str, Any]:
        return {"weights": self.weights_, "bias": self.bias_}

    def restore(self, state: dict[str, Any], classes: int) -> Self:
        self.check_parameters()
        self.classes_, self.weights_, self.bias_ = np.arange(classes), state["weights"], state["bias"]
        return self

    def _explain(self, rows: Matrix, known: Graph) -> Verdict:
        batches = np.split(rows, range(_BATCH, len(rows), _BATCH))
        scores = np.concatenate([self._inputs(batch) @ self.weights_ + self.bias_ for batch in batches])
        return Verdict(smooth(scores, known))

    @abstractmethod
    def _inputs(self, rows: Matrix) -> Matrix: ...


class LinearSVM(Machine):
    def __init__(self, C: float = 1.0, *, min_score: float | None = None) -> None:
        self.C, self.min_score = C, min_score

    def _fit(self, rows: Matrix, targets: Indices) -> None:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            machine = LinearSVC(C=self.C, dual=True, tol=0.01, random_state=0).fit(rows, targets)
        signs = np.array([-1, 1] if len(self.classes_) == 2 else 1)
        self.weights_ = (machine.coef_.T * signs).astype(rows.dtype)
        self.bias_ = (machine.intercept_ * signs).astype(rows.dtype)

    def _inputs(self, rows: Matrix) -> Matrix:
        return rows


class RbfSVM(Machine):
    """With the kernel exp(-gamma ||a - b||^2). Training holds the whole kernel matrix."""

    def __init__(self, C: float = 10.0, gamma: float = 1.0, *, min_score: float | None = None) -> None:
        self.C, self.gamma, self.min_score = C, gamma, min_score

    def state(self) -> dict[str, Any]:
        return {**super().state(), "support": self.support_}

    def restore(self, state: dict[str, Any], classes: int) -> Self:
        self.support_: Matrix = state["support"]
        return super().restore(state, classes)

    def _fit(self, rows: Matrix, targets: Indices) -> None:
        self.support_ = rows
        kernel = self._inputs(rows).astype(np.float64)
        weights = np.zeros((len(rows), len(self.classes_)), rows.dtype)
        self.bias_ = np.zeros(len(self.classes_), rows.dtype)
        for target in range(len(self.classes_)):
            with config_context(assume_finite=True, skip_parameter_validation=True):
                machine = SVC(C=self.C, kernel="precomputed").fit(kernel, targets == target)
            weights[machine.support_, target], self.bias_[target] = (
                machine.dual_coef_[0],
                machine.intercept_[0],
            )
        used = weights.any(axis=1)
        self.support_, self.weights_ = rows[used], weights[used]

    def _inputs(self, rows: Matrix) -> Matrix:
        kernel: Matrix = np.exp(2 * self.gamma * (rows @ self.support_.T - 1))  # Rows have unit length.
        return kernel
