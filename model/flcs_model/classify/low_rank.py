"""Algorithm 1: the low-rank and sparse representation of a batch by itself.

    min  ||Z||_* + beta ||Z||_1 + lam ||E||_1    subject to  Y = Z Y + E

Rows are samples, so Z is the transpose of the paper's.
"""

import numpy as np
from scipy.linalg import eigh

from flcs_model.classify.arrays import Matrix, add_product, norm, soft
from flcs_model.classify.convergence import Convergence

_RELAX, _RELAX_NUCLEAR = 1.6, 1.3
_NUCLEAR_EVERY = 6


def self_representation(
    y: Matrix, beta: float, lam: float, *, max_rounds: int, tol: float
) -> tuple[Matrix, Convergence]:
    """Z [sample, sample], exactly sparse, by ADMM on the splitting Z = P = J.

    The paper takes an SVD for each small gradient step. Here Z is solved exactly through the d x d Gram
    matrix, and only J, which carries the nuclear norm, needs a decomposition. J moves every sixth round.
    """
    count, dims = y.shape
    mu_p, mu_j, mu_e = 2 * (1 + beta), 2.0, 100 * lam
    share = mu_p / (mu_p + mu_j)
    gram = y.T @ y
    inverse = np.linalg.inv(gram + (mu_p + mu_j) / mu_e * np.eye(dims, dtype=y.dtype))
    across = np.ascontiguousarray(y.T)
    # Each block keeps only what its proximal operator is applied to: its variable plus its scaled multiplier.
    before_p, before_j, j, pull_j = (np.zeros((count, count), y.dtype) for _ in range(4))
    before_e = np.zeros_like(y)
    p, e = np.zeros_like(j), np.zeros_like(y)
    history: list[tuple[int, float]] = []
    for done in range(1, max_rounds + 1):
        z = share * (2 * p - before_p) + pull_j
        rebuilt = z @ y
        step = (y - 2 * e + before_e - rebuilt) @ inverse
        add_product(z, step, across)
        rebuilt += step @ gram
        before_p += _RELAX * (z - p)
        before_e += _RELAX * (y - rebuilt - e)
        p, e = soft(before_p, beta / mu_p), soft(before_e, lam / mu_e)
        if done % _NUCLEAR_EVERY == 0 or done == max_rounds:
            before_j += _RELAX_NUCLEAR * (z - j)
            j, nuclear = _shrink_singular_values(before_j, 1 / mu_j)
            pull_j = (1 - share) * (2 * j - before_j)
            history.append((done, nuclear + float(beta * np.abs(p).sum() + lam * np.abs(y - p @ y).sum())))
            gap = max(norm(z - p), norm(z - j), norm(y - rebuilt - e)) / max(norm(y), 1e-12)
            if gap <= tol:
                break
    return p, Convergence(history, gap, gap <= tol)


def _shrink_singular_values(matrix: Matrix, threshold: float) -> tuple[Matrix, float]:
    """The proximal operator of threshold * ||.||_*, and the nuclear norm of its result."""
    squares, vectors = eigh(matrix.T @ matrix, driver="evd", overwrite_a=True, check_finite=False)
    kept = squares > threshold**2
    values, vectors = np.sqrt(squares[kept]), vectors[:, kept]
    half = vectors * np.sqrt(1 - threshold / values)
    return matrix @ (half @ half.T), float((values - threshold).sum())
