"""The paper's PCA: fitted on the training samples, with each sample at unit length before and after."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import eigh
from sklearn.utils.extmath import randomized_svd

from flcs_model.classify.arrays import Matrix, unit

_EXACT_UP_TO = 2500


@dataclass(frozen=True)
class Projection:
    mean: Matrix
    axes: Matrix  # [feature, component]
    spread: Matrix  # each component's standard deviation
    unit_first: bool
    whiten: float = 0.0
    """Components are divided by their spread to this power. The paper's is 0."""

    @classmethod
    def fit(cls, rows: Matrix, dimensions: int, *, standardise: bool = False) -> Self:
        """`standardise` is for features in different units. It replaces the first scaling to unit length."""
        rows = rows if standardise else unit(rows)
        mean, deviation = rows.mean(axis=0), rows.std(axis=0)
        scale = 1 / (deviation + 0.1 * deviation.mean() + 1e-12) if standardise else np.ones_like(mean)
        values, axes = _principal((rows - mean) * scale, dimensions)
        return cls(mean, axes * scale[:, None], values / len(rows) ** 0.5, not standardise)

    def whitened(self, power: float) -> Self:
        return replace(self, whiten=power)

    def components(self, rows: Matrix) -> Matrix:
        return ((unit(rows) if self.unit_first else rows) - self.mean) @ self.axes

    def finish(self, components: Matrix) -> Matrix:
        return unit(components / self.spread**self.whiten)

    def __call__(self, rows: Matrix) -> Matrix:
        return self.finish(self.components(rows))


def _principal(centred: Matrix, count: int) -> tuple[Matrix, Matrix]:
    """Up to `count` singular values that are more than rounding, and their right vectors. At least one."""
    if min(centred.shape) > _EXACT_UP_TO:
        _, values, right = randomized_svd(centred, count, n_oversamples=count // 2, n_iter=4, random_state=0)
        vectors, tall = right.T, True
    else:
        tall = len(centred) >= centred.shape[1]
        squares, vectors = eigh(centred.T @ centred if tall else centred @ centred.T, driver="evd")
        values, vectors = np.sqrt(squares.clip(0))[::-1][:count], vectors[:, ::-1][:, :count]
    values = values.clip(1e-6)
    kept = values > 2e-3 * values[0]
    values, vectors = values[kept], vectors[:, kept]
    return values, vectors if tall else centred.T @ (vectors / values)
