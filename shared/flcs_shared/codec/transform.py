"""y = Phi x and its transpose, for a separable, lapped, orthonormal Phi.

The bases are integers over SCALE, and `synthesise` rounds between its two passes, so its sums stay exact in
float32 and every machine gets the same planes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flcs_shared.codec.layout import BLOCK, OVERLAP, ROW_OF, ROWS, Floats, Grid, Shorts
from flcs_shared.images.resize import Rgb

SCALE = 1024


class Picture:
    """RGB pixels [16 down, 16 across, 3], and planes made from them with a mirrored border of OVERLAP."""

    def __init__(self, pixels: Rgb) -> None:
        self.pixels = pixels
        self._sums = np.result_type(pixels.dtype, np.int16)  # `import flcs` also measures float32 pixels
        self.grid = (pixels.shape[0] // BLOCK, pixels.shape[1] // BLOCK)

    @cached_property
    def _planes(self) -> Rgb:
        return np.pad(self.pixels.transpose(2, 0, 1), ((0, 0), (OVERLAP,) * 2, (OVERLAP,) * 2), "symmetric")

    @cached_property
    def brightness(self) -> Shorts:
        """R + G + B about mid-grey."""
        red, green, blue = self._planes
        total: Shorts = np.add(red, green, dtype=self._sums)
        total += blue
        total -= 3 * 128
        return total

    def quads(self) -> Shorts:
        """Each colour summed over squares of four pixels."""
        rows: Shorts = np.add(self._planes[:, ::2], self._planes[:, 1::2], dtype=self._sums)
        return rows[..., ::2] + rows[..., 1::2]


@dataclass(frozen=True)
class Phi:
    """The factors of Phi, each times SCALE."""

    colour: Floats  # [3, 3]: RGB to luma, which weighs the colours equally, and two chromas
    luma: Floats  # [16, 24]: one side of a block's window to its frequencies
    chroma: Floats  # [8, 12]: the same at half resolution

    def basis(self, plane: int) -> Floats:
        return self.chroma if plane else self.luma

    def pixel_basis(self, plane: int) -> Floats:
        """The orthonormal basis of a plane on full-resolution pixels: [frequencies, 24]."""
        basis = self.chroma.repeat(2, axis=1) * np.float32(0.5**0.5) if plane else self.luma
        return basis / np.float32(SCALE)

    def measure(self, picture: Picture) -> Floats:
        """Phi (x - 128) as [row, block]."""
        y = np.empty((ROWS, *picture.grid), np.float32)
        y[ROW_OF[0]] = _analyse(picture.brightness.astype(np.float32), self.luma, self.colour[0, 0] / SCALE)
        quads = picture.quads()
        chromas = self.colour[1:] @ np.subtract(quads, 4 * 128, dtype=np.float32).reshape(3, -1)
        for rows, chroma in zip(ROW_OF[1:], chromas, strict=True):
            y[rows] = _analyse(chroma.reshape(quads.shape[1:]), self.chroma, 0.5 / SCALE)
        return y.reshape(ROWS, -1)

    def adjoint(self, y: Floats, grid: Grid) -> Floats:
        """Phi^T y + 128 as [height, width, 3], unrounded."""
        luma, *chromas = (self._plane(y, plane, grid, np.asarray) for plane in range(3))
        planes = np.dstack([luma, *(chroma.repeat(2, 0).repeat(2, 1) / 2 for chroma in chromas)])
        pixels: Floats = planes @ (self.colour / np.float32(SCALE)) + 128
        return pixels

    def synthesise(self, y: Floats, plane: int, grid: Grid) -> Floats:
        """One plane of Phi^T y in whole numbers. Chroma comes at half resolution and twice the value."""
        samples = self._plane(y, plane, grid, np.rint)
        limit = 511 if plane else 255  # past any colour, and low enough to keep later sums exact
        return samples.clip(-limit, limit, out=samples)

    def _plane(self, y: Floats, plane: int, grid: Grid, rounded: Callable[[Floats], Floats]) -> Floats:
        basis = self.basis(plane)
        side, (down, across) = len(basis), grid
        blocks = y[ROW_OF[plane]].reshape(side, side, down, across).transpose(3, 1, 0, 2)
        columns = rounded(_overlap(basis, blocks.reshape(across, side, -1)))  # [block, x, (u, down)]
        rows = rounded(_overlap(basis, columns.reshape(-1, side, down).transpose(2, 1, 0).copy()))
        return rows.reshape(down * side, -1)


def _analyse(plane: Floats, basis: Floats, gain: float) -> Floats:
    """A bordered plane -> [frequency down, frequency across, block down, block across]."""
    side, window = basis.shape
    tall = basis @ sliding_window_view(plane, window, axis=0)[::side].swapaxes(1, 2)
    lines = sliding_window_view(tall.reshape(-1, plane.shape[1]), window, axis=1)[:, ::side]
    blocks = lines.swapaxes(0, 1) @ np.ascontiguousarray(basis.T * np.float32(gain / SCALE**2))
    return blocks.reshape(len(blocks), -1, side, side).transpose(2, 3, 1, 0)


def _overlap(basis: Floats, blocks: Floats) -> Floats:
    """Add up the windows, mirrored at both ends: [block, frequency, line] -> [block, at, line]."""
    edge = len(basis) // 4
    windows = (basis.T / np.float32(SCALE)) @ blocks
    core: Floats = windows[:, edge:-edge]
    core[1:, :edge] += windows[:-1, -edge:]
    core[:-1, -edge:] += windows[1:, :edge]
    core[0, :edge] += windows[0, :edge][::-1]
    core[-1, -edge:] += windows[-1, -edge:][::-1]
    return core
