"""Array types and small operations that the package shares. Rows are samples throughout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import get_blas_funcs

Matrix = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Labels = NDArray[Any]


def unit(rows: Matrix) -> Matrix:
    """Each row at length 1. A row of zeros stays as it is."""
    scaled: Matrix = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
    return scaled


def soft(values: Matrix, threshold: float) -> Matrix:
    """The proximal operator of threshold * ||.||_1."""
    shrunk: Matrix = values - values.clip(-threshold, threshold)
    return shrunk


def norm(values: Matrix) -> float:
    return float(np.linalg.norm(values))


def add_product(total: Matrix, left: Matrix, right: Matrix) -> None:
    """total += left @ right, without the temporary. `total` is C-contiguous."""
    gemm = get_blas_funcs("gemm", (total,))
    gemm(1.0, right.T, left.T, beta=1.0, c=total.T, overwrite_c=True)
