"""Finds how the light and the leaves have changed since the last frame. Nothing here needs to be exact."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from flcs_shared.layout import BANDS, BLOCK, OVERLAP, Floats, Grid, Ints, Shorts
from flcs_shared.light import GAIN_UNIT, MAX_LIGHT, OFFSET_UNIT
from flcs_shared.motion import MARGIN
from flcs_shared.neighbours import around
from flcs_shared.transform import Picture

REACH = 4  # of the coarse search, in half-resolution samples
_RIM = 2
_SIDE = BLOCK + 2 * _RIM
_TAPER = np.array([0, 0.55, 0.85, *[1] * (_SIDE - 6), 0.85, 0.55, 0], np.float32)
_WEIGHT = np.outer(_TAPER, _TAPER).ravel()
_PROBES = [(down, across) for down in range(8) for across in range(down % 2, 8, 2)]
Sample = TypeVar("Sample", np.int16, np.float32)
_TEXTURE = slice(BANDS[1].rows.start, BANDS[3].rows.stop)
T = dict(thr=0.75, pool=0.15, bias=0.02, iters=1, far=0.8, left=30, jump=0.8, damp=0.005, ridge=0.005)


def fit_light(y: Floats, last: Shorts) -> Ints:
    """The colour map [3, 4] that best turns the last frame's block means into this frame's."""
    before = np.vstack([last[:3], np.full(last.shape[1], 1024.0)])
    change = y[:3] - before[:3]
    weight = np.ones(last.shape[1])
    for _ in range(2):  # the second fit plays down the blocks that changed in some other way
        gram = (before * weight) @ before.T + np.eye(4) * weight.sum() * 400
        fit = np.linalg.solve(gram, (before * weight) @ change.T).T
        error = np.square(change - fit @ before).sum(axis=0)
        weight = 1 / (1 + error / (error.mean() + 1))
    gains = np.rint(fit[:, :3] * GAIN_UNIT).clip(-GAIN_UNIT, 2 * GAIN_UNIT)
    offsets = np.average(change - gains / GAIN_UNIT @ before[:3], axis=1, weights=weight)
    return np.column_stack([gains, np.rint(offsets / OFFSET_UNIT).clip(-MAX_LIGHT, MAX_LIGHT)]).astype(np.int64)


@dataclass(frozen=True)
class Bowls:
    """Each block's squared error as a function of its vector, in quarter pixels: a bowl about the best."""

    best: Floats  # [2, block]
    floor: Floats  # [block]
    curve: Floats  # [3, block]: down-down, down-across, across-across
    still: Floats  # [block]: the error with no motion

    def error(self, vectors: Ints, blocks: Ints) -> Floats:
        """The error [candidate, n] of vectors [candidate, 2, n]."""
        down, across = (vectors - self.best[:, blocks]).astype(np.float32).swapaxes(0, 1)
        a, b, c = self.curve[:, blocks]
        error: Floats = self.floor[blocks] + a * down * down + 2 * b * down * across + c * across * across
        return error


def search_motion(y: Floats, picture: Picture, last: Floats, last_luma: Floats, step: float) -> Bowls:
    """Search the blocks whose texture has changed by gradients, and those that went far by trial too."""
    count, grid = y.shape[1], picture.grid
    bowls = Bowls(*(np.zeros(shape, np.float32) for shape in ((2, count), count, (3, count), count)))
    change = y[_TEXTURE] - last[_TEXTURE]
    blocks = np.flatnonzero(np.abs(change, out=change).max(axis=0) > T["thr"] * step)
    if not len(blocks):
        return bowls
    corner = np.stack(np.divmod(blocks, grid[1])) * BLOCK
    target = _patches(picture.brightness, corner + OVERLAP - _RIM, _SIDE) * np.float32(3**-0.5)
    whole = np.zeros_like(corner)

    def descend(some: Ints) -> tuple[Floats, Floats]:
        source = _patches(last_luma, corner[:, some] + whole[:, some] + MARGIN - _RIM, _SIDE)
        shift, error, floor, curve = _gradient_step(target[some], source)
        at = blocks[some]
        better = (floor < bowls.floor[at]) | (bowls.still[at] == 0)
        at, some = at[better], some[better]
        bowls.best[:, at] = 4 * (whole[:, some] + shift[:, better])
        bowls.floor[at], bowls.curve[:, at] = floor[better], curve[:, better] / 16
        return shift, error

    shift, bowls.still[blocks] = descend(np.arange(len(blocks)))
    far = np.flatnonzero((np.abs(shift).max(axis=0) > T["far"]) | (bowls.floor[blocks] > T["left"] * step**2))
    if len(far):
        whole[:, far] = 2 * _coarse(picture.brightness, last_luma, corner[:, far] // 2, blocks[far], grid)
        near = far[~whole[:, far].any(axis=0)]
        whole[:, near] = np.rint(shift[:, near])
    for _ in range(T["iters"]):
        far = far[whole[:, far].any(axis=0)]
        if len(far):
            jump = np.rint(descend(far)[0] * T["jump"]).astype(np.int64)
            whole[:, far] += jump
            far = far[jump.any(axis=0)]
    return bowls


def _patches(plane: NDArray[Sample], corner: Ints, side: int) -> NDArray[Sample]:
    return sliding_window_view(plane, (side, side))[corner[0], corner[1]]


def _detail(half: Shorts) -> Shorts:
    """Take off the local mean, which a change of light would shift."""
    tall = half[:-4] + half[2:-2] + half[4:]
    half[2:-2, 2:-2] -= (tall[:, :-4] + tall[:, 2:-2] + tall[:, 4:]) // 9
    return half


def _halve(plane: NDArray[Sample], gain: float) -> Shorts:
    rows = plane[::2] + plane[1::2]
    return ((rows[:, ::2] + rows[:, 1::2]) * np.float32(gain)).astype(np.int16)


def _coarse(brightness: Shorts, last_luma: Floats, corner: Ints, blocks: Ints, grid: Grid) -> Ints:
    """Try every shift within REACH at half resolution."""
    side, span = BLOCK // 2, 2 * REACH + 1
    now, before = _detail(_halve(brightness, 3**-0.5 / 4)), _detail(_halve(last_luma, 1 / 4))
    # The blocks go on the last axis, so that the arithmetic runs along it.
    target = _patches(now, corner + OVERLAP // 2, side).transpose(1, 2, 0).copy()
    area = _patches(before, corner + MARGIN // 2 - REACH, side + 2 * REACH).transpose(1, 2, 0).copy()
    shifted = sliding_window_view(area, (side, side), axis=(0, 1)).transpose(3, 4, 0, 1, 2)
    cost = np.zeros((span, span, len(blocks)), np.int16)
    for down, across in _PROBES:
        difference = shifted[down, across] - target[down, across]
        cost += np.abs(difference, out=difference)
    # Neighbours vote too: a leaf's edge alone cannot tell how far it slid along itself.
    votes = np.zeros((span * span, grid[0] * grid[1]), np.float32)
    votes[:, blocks] = own = cost.reshape(span * span, -1)
    shifts = np.indices((span, span)).reshape(2, -1) - REACH
    total = own + np.float32(T["pool"]) * around(votes, grid)[:, blocks]
    total *= (1 + T["bias"] * np.hypot(*shifts)).astype(np.float32)[:, None]
    best: Ints = shifts[:, total.argmin(axis=0)]
    return best


def _gradient_step(target: Floats, source: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """One Lucas-Kanade step on patches: the shift in pixels, the error before and after, its curvature."""
    both = (target + source).ravel()
    terms = np.zeros((3, len(both)), np.float32)
    np.subtract(both[2 * _SIDE :], both[: -2 * _SIDE], out=terms[0, _SIDE:-_SIDE])
    np.subtract(both[2:], both[:-2], out=terms[1, 1:-1])
    np.subtract(target.ravel(), source.ravel(), out=terms[2])
    flat = terms.reshape(3, len(target), -1)
    flat *= _WEIGHT  # which also clears the rim, where the differences above run off their patch
    sums = flat @ _WEIGHT / np.linalg.norm(_WEIGHT)

    def product(i: int, j: int) -> Floats:
        centred: Floats = np.einsum("np,np->n", flat[i], flat[j]) - sums[i] * sums[j]
        return centred

    a, b, c = product(0, 0) / 16, product(0, 1) / 16, product(1, 1) / 16
    pull_down, pull_across, error = product(0, 2) / 4, product(1, 2) / 4, np.maximum(product(2, 2), 1)
    damping = T["damp"] * (a + c) + T["ridge"] * error + 1
    da, dc = a + damping, c + damping
    shift = np.stack([dc * pull_down - b * pull_across, da * pull_across - b * pull_down]) / (da * dc - b * b)
    down, across = shift.clip(-2, 2, out=shift)
    bend = a * down * down + 2 * b * down * across + c * across * across
    floor = error - 2 * (down * pull_down + across * pull_across) + bend
    return shift, error, np.maximum(floor, 0), np.stack([da, b, dc])
