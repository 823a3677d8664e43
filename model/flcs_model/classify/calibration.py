"""Scores to confidence, and to "unknown", by what held-out examples scored."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from flcs_model.classify.arrays import Indices, Matrix


@dataclass(frozen=True)
class Calibration:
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
