"""Classifiers that write a sample as a mix of the training samples, and ask which class explains it best."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from flcs_model.classify import graphs
from flcs_model.classify.arrays import Indices, Matrix, unit
from flcs_model.classify.base import Estimator, Verdict
from flcs_model.classify.graphs import Graph
from flcs_model.classify.solvers import Dictionary, self_representation, sparse_codes
from flcs_shared.terminal.console import progress

BATCH = 1250
GRAPHS = ("low-rank", "neighbours", "discriminant")

_COMPANY = 4


class Coder(Estimator):
    """`atoms_` are the training samples in order of class, and `targets_` their classes."""

    batch_size: int
    _codes_together = False  # Otherwise known edges cannot shape the codes, and smooth the scores.

    def explain(self, X: ArrayLike, edges: ArrayLike | None = None, *, codes: bool = False) -> Verdict:
        """With `codes`, the verdict keeps the coding matrix, whose size no batch bounds."""
        rows = self._rows(X)
        return self._explain(rows, graphs.known_graph(edges, len(rows)), keep=codes)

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


class SelfSupervisedSparseCoding(Coder):
    """Li et al., "Self-supervised sparse coding scheme for image classification based on low rank
    representation", PLOS ONE 2018. A sample's label depends on the rest of its batch.

    `eta` weighs the codes' sparsity and `xi` the learned graph. `beta` and `lam` weigh that graph's sparsity
    and its errors; by default `lam` follows the data. `graph` is one of GRAPHS, of which the first is the
    paper's. Known edges join the graph with their own weights, which `xi` does not scale.
    """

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
        self.eta, self.xi, self.beta, self.lam, self.graph = eta, xi, beta, lam, graph
        self.batch_size, self.max_rounds, self.tol, self.min_score = batch_size, max_rounds, tol, min_score

    def check_parameters(self) -> None:
        super().check_parameters()
        if self.graph not in GRAPHS:
            raise ValueError(f"graph must be one of {', '.join(GRAPHS)}, not {self.graph!r}")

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
        codes, report = sparse_codes(
            self.dictionary_,
            rows,
            self.eta,
            graphs.laplacian(weights),
            max_rounds=self.max_rounds,
            tol=self.tol,
        )
        verdict.coding.append(report)
        return codes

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


class SRC(Coder):
    """Sparse representation classification (Wright et al. 2009), by the lasso."""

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
        codes, report = sparse_codes(
            self.dictionary_, rows, self.eta, max_rounds=self.max_rounds, tol=self.tol
        )
        verdict.coding.append(report)
        return codes


class CRC(Coder):
    """Collaborative representation classification (Zhang et al. 2011): ridge codes of weight `c`, and each
    class's residual over the length of its part of the code."""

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
