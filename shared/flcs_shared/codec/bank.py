"""The bank of earlier frames, and prediction from a weighted sum of them.

A fixed camera sees one scene under a few kinds of light, so a new frame is close to a mix of old ones. The
node fits the weights and sends the few that pay. Both ends then correct the last frame before motion is
applied.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from flcs_shared.codec.layout import BANDS, LIMIT, ROWS, Floats, Ints, Shorts

# Each group of rows has its own weights: the means with coarse luma, fine luma, and chroma.
COARSE = BANDS[2].rows.stop
GROUPS = (slice(0, COARSE), slice(COARSE, BANDS[6].rows.start), slice(BANDS[6].rows.start, ROWS))
WEIGHT_UNIT, MAX_WEIGHT = 32, 127
FLAG_CLASS, WEIGHT_CLASS = 14, 48  # of whether a weight is sent, and of its value
FINE_SHIFT = 2  # rows past the coarse ones are kept in 8 bits, less this many of their low bits
_STRIDE = 4  # of older frames, those that the encoder's cycle codes most finely are kept

_PROBE_BLOCKS = 128
_MOST_WEIGHTS = 7
_LEAST_BITS = 40  # that a weight must save

Rows = tuple[Shorts, NDArray[np.int8]]  # [COARSE, block], and the other rows


class BankFrame:
    """An earlier frame of one slice. A saved one is read only when its rows are first needed."""

    def __init__(self, age: int, check: int, rows: Rows | Callable[[], Rows]) -> None:
        self.age = age  # frames since the key frame
        self.check = check  # tells it from a frame of that age after another key frame
        self._rows = rows

    @classmethod
    def of(cls, age: int, y: Shorts) -> "BankFrame":
        fine = y[COARSE:] + np.int16(1 << FINE_SHIFT - 1)
        fine >>= FINE_SHIFT
        rows = y[:COARSE].copy(), fine.clip(-128, 127, out=fine).astype(np.int8)
        return cls(age, zlib.crc32(rows[1].data, zlib.crc32(rows[0].data)), rows)

    @property
    def rows(self) -> Rows:
        if callable(self._rows):
            self._rows = self._rows()
        return self._rows

    @cached_property
    def probe(self) -> Shorts:
        """[row, probe block]"""
        coarse, fine = (part.take(probe_blocks(part.shape[1]), axis=1) for part in self.rows)
        return np.concatenate([coarse, fine.astype(np.int16) << FINE_SHIFT])

    def __reduce__(self) -> tuple[type["BankFrame"], tuple[int, int, Rows]]:
        return BankFrame, (self.age, self.check, self.rows)


def add_to_bank(bank: tuple[BankFrame, ...], y: Shorts, depth: int) -> tuple[BankFrame, ...]:
    """The bank after a new frame. Once it is full, it keeps every fourth frame of its older two thirds."""
    if not depth:
        return ()
    bank = (*bank, BankFrame.of(bank[-1].age + 1 if bank else 0, y))
    if len(bank) <= depth:
        return bank
    older = bank[: len(bank) - depth // 3 - 1]
    dropped = next((frame for frame in older if frame.age % _STRIDE), bank[0])
    return tuple(frame for frame in bank if frame is not dropped)


def mix_bank(weights: Ints, last: Shorts, bg_delta: Floats, bank: Sequence[BankFrame]) -> Shorts:
    """The last frame, corrected by the weights [group, 1 + frame]. `bg_delta` follows it, in place.

    The first weight is of the background less the last frame. The others are each of a bank frame less the
    last, except the final one, which is of the last frame itself. The fixed order of terms makes it exact.
    """
    mixed = last.copy()
    for (towards, *others, own), rows in zip(weights.tolist(), GROUPS, strict=True):
        if not (towards or own or any(others)):
            continue
        change = last[rows] * np.float32((own - sum(others)) / WEIGHT_UNIT)
        change += bg_delta[rows] * np.float32(towards / WEIGHT_UNIT)
        for weight, frame in zip(others, bank, strict=False):
            if weight and rows.start:
                fine = frame.rows[1][rows.start - COARSE : rows.stop - COARSE]
                change += fine * np.float32((weight << FINE_SHIFT) / WEIGHT_UNIT)
            elif weight:
                change += frame.rows[0] * np.float32(weight / WEIGHT_UNIT)
        np.rint(change, out=change).clip(-LIMIT, LIMIT, out=change)
        bg_delta[rows] -= change
        mixed[rows] += change.astype(np.int16)
    return mixed.clip(-LIMIT, LIMIT, out=mixed)


@cache
def probe_blocks(count: int) -> Ints:
    """The blocks on which weights are fitted, spread evenly but in no pattern that a tray could share."""
    spread = np.arange(_PROBE_BLOCKS) * 0.6180339887 % 1
    return np.arange(count) if count <= _PROBE_BLOCKS else np.sort((spread * count).astype(np.intp))


def fit_weights(
    error: Floats, last: Shorts, bg_delta: Shorts, bank: Sequence[BankFrame], bits: Floats
) -> Ints:
    """The weights that best explain `error`. Arrays are [row, probe block].

    `bits` [probe block] is how many bits of the slice a unit less of squared error in that block saves.
    """
    differences = np.stack(
        [bg_delta, *(frame.probe for frame in bank[:-1]), last, np.rint(error).astype(np.int16)]
    )
    differences[1:-2] -= last
    scale = np.sqrt(bits)
    weights = np.zeros((len(GROUPS), len(differences) - 1), np.int64)
    for group, rows in enumerate(GROUPS):
        atoms = (differences[:, rows] * scale).reshape(len(differences), -1)
        products = atoms[:-1] @ atoms.T  # not square, since that kernel gives NaN on emulated ARM
        best = _pursue(products[:, :-1], products[:, -1])
        weights[group] = np.rint(best * WEIGHT_UNIT).clip(-MAX_WEIGHT, MAX_WEIGHT)
    return weights


def _pursue(products: Floats, match: Floats) -> NDArray[np.float64]:
    """Orthogonal matching pursuit: take the atom that saves most bits, for as long as one pays."""
    gram = products + np.diag(1e-4 * np.diag(products).astype(np.float64) + 1)
    left, rest, chosen = match.astype(np.float64), gram.copy(), []
    for _ in range(_MOST_WEIGHTS):
        saved = left**2 / np.maximum(np.diag(rest), 1)
        best = int(saved.argmax())
        if not saved[best] >= _LEAST_BITS:
            break
        chosen.append(best)
        along = rest[best] / rest[best, best]
        left -= along * left[best]
        rest -= np.outer(along, rest[best])
    weights = np.zeros(len(match))
    weights[chosen] = np.linalg.solve(gram[np.ix_(chosen, chosen)], match[chosen])
    return weights
