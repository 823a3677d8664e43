"""A few thousand bytes from which the error of any reconstruction of an image can be measured.

Each value of the image is added to one of k sums with a random sign. The sums of the original less those of a
reconstruction are the sums of its errors, and the expectation of their squares is the total squared error.
So the estimate has no bias, unlike a comparison with a JPEG, and its spread is about sqrt(2 / k).
"""

import hashlib
import math

import numpy as np

from flcs_shared.layout import Pixels

SIZES = (2039, 1021, 509, 251, 127)  # primes, so that no row length sends a column to one sum

_ROUNDS = 512  # of k values, summed at once
_MAX_PSNR = 100.0


def sketch(rgb: Pixels, sums: int, seed: bytes) -> bytes:
    """The sums, modulo 2^16."""
    values = rgb.reshape(-1)
    bits = np.frombuffer(hashlib.shake_128(seed).digest(-(-values.size // 8)), np.uint8)
    total = np.zeros(sums, np.int64)
    for start in range(0, values.size, _ROUNDS * sums):
        part = values[start : start + _ROUNDS * sums].astype(np.int16)
        part *= 1 - 2 * np.unpackbits(bits[start // 8 :], count=part.size).astype(np.int8)
        total += np.pad(part, (0, -part.size % sums)).reshape(-1, sums).sum(axis=0)
    return total.astype(">u2").tobytes()


def sketched_psnr(original: bytes, seed: bytes, rgb: Pixels) -> float:
    """The PSNR of `rgb` in dB, against the image of which `original` is the sketch."""
    theirs, ours = (np.frombuffer(data, ">u2") for data in (original, sketch(rgb, len(original) // 2, seed)))
    error = float(np.square((theirs - ours).astype(np.int16), dtype=np.float64).sum()) / rgb.size
    return min(10 * math.log10(255**2 / error), _MAX_PSNR) if error else _MAX_PSNR
