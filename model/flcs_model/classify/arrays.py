"""Array types and the scaling that the package shares. Rows are samples throughout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Labels = NDArray[Any]


def unit(rows: Matrix) -> Matrix:
    """Each row at length 1. A row of zeros stays as it is."""
    scaled: Matrix = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
    return scaled
