"""Looking sideways on the grid of blocks. Arrays are [..., block], in raster order."""

from functools import lru_cache

import numpy as np

from flcs_shared.layout import Floats, Grid, Ints


def around(values: Floats, grid: Grid) -> Floats:
    """The sum over each block and its eight neighbours, added in a fixed order."""
    cells = values.reshape(-1, *grid)
    tall = cells.copy()
    tall[:, 1:] += cells[:, :-1]
    tall[:, :-1] += cells[:, 1:]
    wide = tall.copy()
    wide[:, :, 1:] += tall[:, :, :-1]
    wide[:, :, :-1] += tall[:, :, 1:]
    return wide.reshape(values.shape)


@lru_cache(maxsize=16)
def lattices(grid: Grid) -> tuple[Ints, ...]:
    """The blocks in three rounds, so that those of the later two lie between blocks already coded."""
    down, across = np.indices(grid).reshape(2, -1) % 2
    rounds = (down + across == 0, down + across == 2, down + across == 1)
    return tuple(np.flatnonzero(members) for members in rounds if members.any())
