"""The estimators, which follow scikit-learn's conventions and add known edges and the answer "unknown".

A coder writes a sample as a mix of the training samples, and asks which class explains it best. The support
vector machines set one class against the rest. They are trained by scikit-learn and kept as arrays.
"""

import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from flcs_model.classify import graphs
from flcs_model.classify.graphs import Graph, known_graph
from flcs_model.classify.samples import Indices, Labels, Matrix, progress, unit
from flcs_model.classify.solvers import Convergence, Dictionary, self_representation, sparse_codes

UNKNOWN = "unknown"
BATCH = 1250
GRAPHS = ("low-rank", "neighbours", "discriminant")

_FLOATS = (np.float32, np.float64)
_COMPANY = 4
_KERNEL_BATCH = 1000

# What a parameter must be, in words and as a test.
_Rule = tuple[str, Callable[[Any], bool]]
_COUNT: _Rule = "a whole number above 0", lambda n: isinstance(n, Integral) and int(n) > 0
_POSITIVE: _Rule = "a number above 0", lambda x: isinstance(x, Real) and 0 < float(x) < np.inf
_NOT_NEGATIVE: _Rule = "a number, 0 or more", lambda x: isinstance(x, Real) and 0 <= float(x) < np.inf
_POSITIVE_OR_NONE: _Rule = _POSITIVE[0], lambda x: x is None or _POSITIVE[1](x)
_GRAPH: _Rule = f"one of {', '.join(GRAPHS)}", lambda name: name in GRAPHS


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
    _rules: ClassVar[dict[str, _Rule]]  # for the estimator's own parameters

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
        for name, (wanted, holds) in self._rules.items():
            if not holds(value := getattr(self, name)):
                raise ValueError(f"{name} must be {wanted}, not {value!r}")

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


class Coder(Estimator):
    """`atoms_` are the training samples in order of class, and `targets_` their classes."""

    batch_size: int
    _rules: ClassVar = {"batch_size": _COUNT}
    _codes_together = False  # Otherwise known edges cannot shape the codes, and smooth the scores.

    def explain(self, X: ArrayLike, edges: ArrayLike | None = None, *, codes: bool = False) -> Verdict:
        """With `codes`, the verdict keeps the coding matrix, whose size no batch bounds."""
        rows = self._rows(X)
        return self._explain(rows, known_graph(edges, len(rows)), keep=codes)

    def state(self) -> dict[str, Any]:
        return {"atoms": self.atoms_, "targets": self.targets_.astype("<i4")}

    def restore(self, state: dict[str, Any], classes: int) -> Self:
        return self.fit(state["atoms"], state["targets"])

    def _fit(self, rows: Matrix, targets: Indices) -> None:
        order = np.argsort(targets, kind="stable")
        self.atoms_, self.targets_ = rows[order], targets[order]
        self.dictionary_ = Dictionary(self.atoms_)

    def _explain(self, rows: Matrix, known: Graph, *, keep: bool = False) -> Verdict:
        rows = rows.astype(self.atoms_.dtype, copy=False)
        scores = np.empty((len(rows), len(self.classes_)), rows.dtype)
        residuals = np.empty_like(scores)
        verdict = Verdict(
            scores, residuals, np.empty((len(rows), len(self.atoms_)), rows.dtype) if keep else None
        )
        batches = graphs.batches(rows, known, self.batch_size)
        for batch in progress(batches, "Labelling batches") if len(batches) > 1 else batches:
            codes = self._code(rows[batch], known[batch][:, batch], verdict)
            residuals[batch], scores[batch] = self._judge(rows[batch], codes)
            if verdict.codes is not None:
                verdict.codes[batch] = codes
        if not self._codes_together:
            verdict.scores = graphs.smooth(scores, known)
        return verdict

    @abstractmethod
    def _code(self, rows: Matrix, known: Graph, verdict: Verdict) -> Matrix:
        """One batch's codes. Adds its solvers' reports to `verdict`."""

    def _judge(self, rows: Matrix, codes: Matrix) -> tuple[Matrix, Matrix]:
        """Residuals and scores."""
        residuals = self._residuals(rows, codes)
        return residuals, 1 - residuals

    def _residuals(self, goal: Matrix, codes: Matrix) -> Matrix:
        parts = (codes[:, part] @ self.atoms_[part] for part in self._slices())
        return np.stack([np.linalg.norm(goal - part, axis=1) for part in parts], axis=1)

    def _slices(self) -> list[slice]:
        ends = np.searchsorted(self.targets_, np.arange(len(self.classes_) + 1))
        return list(map(slice, ends, ends[1:]))


class SRC(Coder):
    """Sparse representation classification (Wright et al. 2009), by the lasso."""

    _rules: ClassVar = {**Coder._rules, "eta": _POSITIVE, "max_rounds": _COUNT, "tol": _NOT_NEGATIVE}

    def __init__(
        self,
        eta: float = 0.02,
        *,
        batch_size: int = BATCH,
        max_rounds: int = 200,
        tol: float = 0.004,
        min_score: float | None = None,
    ) -> None:
        self.eta, self.batch_size, self.max_rounds = eta, batch_size, max_rounds
        self.tol, self.min_score = tol, min_score

    def _code(self, rows: Matrix, known: Graph, verdict: Verdict) -> Matrix:
        return self._lasso(rows, None, verdict)

    def _lasso(self, rows: Matrix, laplacian: Matrix | None, verdict: Verdict) -> Matrix:
        codes, report = sparse_codes(
            self.dictionary_, rows, self.eta, laplacian, max_rounds=self.max_rounds, tol=self.tol
        )
        verdict.coding.append(report)
        return codes


class SelfSupervisedSparseCoding(SRC):
    """Li et al., "Self-supervised sparse coding scheme for image classification based on low rank
    representation", PLOS ONE 2018. A sample's label depends on the rest of its batch.

    `eta` weighs the codes' sparsity and `xi` the learned graph. `beta` and `lam` weigh that graph's sparsity
    and its errors; by default `lam` follows the data. `graph` is one of GRAPHS, of which the first is the
    paper's. Known edges join the graph with their own weights, which `xi` does not scale.
    """

    _rules: ClassVar = {
        **SRC._rules,
        "xi": _NOT_NEGATIVE,
        "beta": _NOT_NEGATIVE,
        "lam": _POSITIVE_OR_NONE,
        "graph": _GRAPH,
    }
    _codes_together = True

    def __init__(
        self,
        eta: float = 0.02,
        xi: float = 1.0,
        *,
        beta: float = 0.5,
        lam: float | None = None,
        graph: str = "low-rank",
        batch_size: int = BATCH,
        max_rounds: int = 200,
        tol: float = 0.004,
        min_score: float | None = None,
    ) -> None:
        super().__init__(eta, batch_size=batch_size, max_rounds=max_rounds, tol=tol, min_score=min_score)
        self.xi, self.beta, self.lam, self.graph = xi, beta, lam, graph

    def _fit(self, rows: Matrix, targets: Indices) -> None:
        super()._fit(rows, targets)
        if self.graph == "discriminant":
            self.metric_ = graphs.discriminant(rows, targets)

    def _code(self, rows: Matrix, known: Graph, verdict: Verdict) -> Matrix:
        weights = known.toarray().astype(rows.dtype)
        if self.xi:
            # In a batch with few samples of each class, the nearest are mostly of other classes.
            trust = min(len(rows) / (_COMPANY * len(self.classes_)), 1) ** 2
            weights += trust * self.xi * graphs.normalised(self._learn_graph(rows, verdict))
        return self._lasso(rows, graphs.laplacian(weights), verdict)

    def _learn_graph(self, rows: Matrix, verdict: Verdict) -> Matrix:
        if self.graph == "neighbours":
            return graphs.nearest(rows, mutual=True)
        if self.graph == "discriminant":
            centre, metric = self.metric_
            return graphs.nearest(unit((rows - centre) @ metric), mutual=False)
        # A row costs 1 + beta as its own copy and lam * |row|_1 as pure error. Only near the balance of the
        # two is it worth writing with other rows.
        lam = self.lam or 1.15 * (1 + self.beta) / max(float(np.abs(rows).sum(axis=1).mean()), 1)
        z, report = self_representation(rows, self.beta, lam, max_rounds=self.max_rounds, tol=8 * self.tol)
        verdict.graph.append(report)
        return graphs.affinity(z)

    def _judge(self, rows: Matrix, codes: Matrix) -> tuple[Matrix, Matrix]:
        """The paper's rule takes residuals from the reconstruction. Where little is reconstructed they are
        all small, so the score is how much of it a class accounts for."""
        rebuilt = codes @ self.atoms_
        residuals = self._residuals(rebuilt, codes)
        return residuals, np.linalg.norm(rebuilt, axis=1, keepdims=True) - residuals


class CRC(Coder):
    """Collaborative representation classification (Zhang et al. 2011): ridge codes of weight `c`, and each
    class's residual over the length of its part of the code."""

    _rules: ClassVar = {**Coder._rules, "c": _POSITIVE}

    def __init__(self, c: float = 0.1, *, batch_size: int = BATCH, min_score: float | None = None) -> None:
        self.c, self.batch_size, self.min_score = c, batch_size, min_score

    def _code(self, rows: Matrix, known: Graph, verdict: Verdict) -> Matrix:
        dictionary = self.dictionary_
        codes: Matrix = (rows @ dictionary.axes / (dictionary.energy + self.c)) @ dictionary.atoms.T
        return codes

    def _judge(self, rows: Matrix, codes: Matrix) -> tuple[Matrix, Matrix]:
        lengths = np.stack([np.linalg.norm(codes[:, part], axis=1) for part in self._slices()], axis=1)
        residuals = (self._residuals(rows, codes) + 1e-6) / (lengths + 1e-12)
        return residuals, 1 / residuals


class LLC(Coder):
    """Locality-constrained linear coding (Wang et al. 2010), in its fast form: the best affine mix of the
    nearest training samples. The label follows SRC's rule."""

    _rules: ClassVar = {**Coder._rules, "neighbours": _COUNT, "c": _POSITIVE}

    def __init__(
        self,
        neighbours: int = 15,
        c: float = 0.01,
        *,
        batch_size: int = BATCH,
        min_score: float | None = None,
    ) -> None:
        self.neighbours, self.c, self.batch_size, self.min_score = neighbours, c, batch_size, min_score

    def _code(self, rows: Matrix, known: Graph, verdict: Verdict) -> Matrix:
        count = min(self.neighbours, len(self.atoms_))
        nearest = np.argpartition(rows @ self.atoms_.T, -count, axis=1)[:, -count:]
        offsets = self.atoms_[nearest] - rows[:, None]  # [sample, neighbour, feature]
        gram = (offsets @ offsets.transpose(0, 2, 1)).astype(np.float64)
        gram += (self.c * np.einsum("sii->s", gram) / count + 1e-9)[:, None, None] * np.eye(count)
        weights = np.linalg.solve(gram, np.ones((len(rows), count, 1)))[..., 0]
        codes = np.zeros((len(rows), len(self.atoms_)), rows.dtype)
        np.put_along_axis(codes, nearest, weights / weights.sum(axis=1, keepdims=True), axis=1)
        return codes


class Machine(Estimator):
    """Scores are `_inputs(rows) @ weights_ + bias_`."""

    weights_: Matrix
    bias_: Matrix
    _arrays: tuple[str, ...] = ("weights", "bias")  # what `fit` leaves, less each name's last underscore

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, f"{name}_") for name in self._arrays}

    def restore(self, state: dict[str, Any], classes: int) -> Self:
        self.check_parameters()
        self.classes_ = np.arange(classes)
        for name in self._arrays:
            setattr(self, f"{name}_", state[name])
        return self

    def _explain(self, rows: Matrix, known: Graph) -> Verdict:
        batches = np.split(rows, range(_KERNEL_BATCH, len(rows), _KERNEL_BATCH))
        scores = np.concatenate([self._inputs(batch) @ self.weights_ + self.bias_ for batch in batches])
        return Verdict(graphs.smooth(scores, known))

    @abstractmethod
    def _inputs(self, rows: Matrix) -> Matrix: ...


class LinearSVM(Machine):
    _rules: ClassVar = {"C": _POSITIVE}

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

    _rules: ClassVar = {"C": _POSITIVE, "gamma": _POSITIVE}
    _arrays = (*Machine._arrays, "support")

    def __init__(self, C: float = 10.0, gamma: float = 1.0, *, min_score: float | None = None) -> None:
        self.C, self.gamma, self.min_score = C, gamma, min_score

    def _fit(self, rows: Matrix, targets: Indices) -> None:
        self.support_ = rows
        kernel = self._inputs(rows).astype(np.float64)
        weights = np.zeros((len(rows), len(self.classes_)), rows.dtype)
        self.bias_ = np.zeros(len(self.classes_), rows.dtype)
        for target in range(len(self.classes_)):
            with config_context(assume_finite=True, skip_parameter_validation=True):
                machine = SVC(C=self.C, kernel="precomputed").fit(kernel, targets == target)
            weights[machine.support_, target] = machine.dual_coef_[0]
            self.bias_[target] = machine.intercept_[0]
        used = weights.any(axis=1)
        self.support_, self.weights_ = rows[used], weights[used]

    def _inputs(self, rows: Matrix) -> Matrix:
        kernel: Matrix = np.exp(2 * self.gamma * (rows @ self.support_.T - 1))  # Rows have unit length.
        return kernel
