"""Algorithm 2: sparse codes whose reconstructions are smooth over a graph.

    min  1/2 ||Y - A X||^2 + eta ||A||_1 + 1/2 tr((A X)' L (A X))

Rows are samples, so A is the transpose of the paper's, and L includes its weight xi. With no L, this is SRC's
lasso.
"""

import numpy as np
from scipy.linalg import eigh, get_blas_funcs

from flcs_model.classify.arrays import Matrix, add_product, norm
from flcs_model.classify.convergence import Convergence

_RELAX = 1.7
_CHECK_EVERY = 5


class Dictionary:
    """Training samples on their own principal axes, where X'X is diagonal. Made once for every batch."""

    def __init__(self, x: Matrix) -> None:
        left, values, right = np.linalg.svd(x, full_matrices=False)
        self.atoms: Matrix = left * values  # [atom, axis]
        self.axes: Matrix = right.T  # [feature, axis]
        self.energy: Matrix = values**2


def sparse_codes(
    dictionary: Dictionary,
    y: Matrix,
    eta: float,
    laplacian: Matrix | None = None,
    *,
    max_rounds: int,
    tol: float,
) -> tuple[Matrix, Convergence]:
    """A [sample, atom], exactly sparse, by ADMM on the splitting A = B.

    The paper takes a gradient step a round and needs thousands. Here the quadratic part is solved exactly,
    since it is diagonal on the eigenvectors of L and X'X. The only large array is T = B + multiplier, which
    a round passes through two products with X.
    """
    atoms, energy = dictionary.atoms, dictionary.energy
    rho = 0.45 * len(atoms) ** 0.5 * eta**0.75  # Any rho converges. This is near the quickest for unit rows.
    across, target = np.ascontiguousarray(atoms.T), y @ dictionary.axes
    outside = max(norm(y) ** 2 - norm(target) ** 2, 0)
    modes, stiffness = None, np.ones((1, 1), y.dtype)
    if laplacian is not None:
        values, modes = eigh(laplacian, driver="evd", check_finite=False)
        stiffness, target = 1 + values.clip(0)[:, None], modes.T @ target
    gain = _RELAX / (energy * stiffness + rho)

    t = np.zeros((len(y), len(atoms)), y.dtype)
    multiplier, t_rebuilt = np.zeros_like(t), np.zeros_like(target)  # rebuilt rows are on the modes of L
    multiplier_rebuilt = np.zeros_like(target)
    axpy = get_blas_funcs("axpy", (t,))
    history: list[tuple[int, float]] = []
    for done in range(1, max_rounds + 1):
        check = done % _CHECK_EVERY == 0 or done == max_rounds
        last = t.copy() if check else t
        step = gain * (target - stiffness * (t_rebuilt - 2 * multiplier_rebuilt))
        axpy(multiplier.ravel(), t.ravel(), a=-_RELAX)
        add_product(t, step if modes is None else modes @ step, across)
        t_rebuilt += step * energy - _RELAX * multiplier_rebuilt
        t.clip(-eta / rho, eta / rho, out=multiplier)
        multiplier_rebuilt = multiplier @ atoms if modes is None else modes.T @ (multiplier @ atoms)
        if check:
            moved = norm(np.subtract(last, t, out=last)) / _RELAX
            codes = np.subtract(t, multiplier, out=last)
            rebuilt = t_rebuilt - multiplier_rebuilt
            quadratic = outside + norm(target - rebuilt) ** 2 + float(((stiffness - 1) * rebuilt**2).sum())
            history.append((done, quadratic / 2 + eta * float(np.abs(codes).sum())))
            gap = moved / max(norm(t), 1e-12)
            if gap <= tol:
                break
    return codes, Convergence(history, gap, gap <= tol)
