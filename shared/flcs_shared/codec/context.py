"""The small integer network that predicts a band and gives its values their classes.

It runs once a band on every block, and its hidden values carry over to the next band. Inputs and hidden
values are whole numbers within +-CLIP, and weights are whole numbers over WEIGHT_UNIT, so that float32 matrix
products are exact whatever order a BLAS adds them in.
"""

from dataclasses import dataclass

import numpy as np

from flcs_shared.codec.entropy import CLASSES
from flcs_shared.codec.layout import Classes, Floats

ONE = 64  # an activation of 1.0
CLIP = 511
WEIGHT_UNIT = 128
MIX_UNIT = 128  # a reference's weight of 1.0
MAX_MIX = 255
CLASS_UNIT = 8  # activation steps between classes


@dataclass(frozen=True)
class Layer:
    weight: Floats  # [out, in], over WEIGHT_UNIT
    bias: Floats  # [out, 1]

    def __call__(self, inputs: Floats) -> Floats:
        out = self.weight @ inputs
        out += self.bias
        return out


@dataclass(frozen=True)
class Stage:
    """The network's layers for one band."""

    trunk: Layer  # the last band's hidden values, and features -> hidden
    head: Layer  # hidden -> the flag's class, and the mix of references
    detail: Layer  # hidden and the sizes of nearby values -> each row's class

    def run(self, inputs: Floats) -> tuple[Floats, Classes, Floats]:
        """From [input, block]: the hidden values, the flags' classes and the mix."""
        hidden = self.trunk(inputs)
        np.rint(hidden, out=hidden).clip(0, CLIP, out=hidden)
        out = self.head(hidden)
        return hidden, to_class(out[0]), np.rint(out[1:]).clip(-MAX_MIX, MAX_MIX)


def to_class(activation: Floats) -> Classes:
    """Overwrites `activation`."""
    activation *= np.float32(1 / CLASS_UNIT)
    activation += np.float32(CLASSES / 2)
    return activation.clip(0, CLASSES - 1, out=activation).astype(np.uint8)


def root_of(values: Floats) -> Floats:
    """The square root of magnitudes, in place, as a feature."""
    # A whole number's root is never near a half, so 32-bit ARM's approximate root rounds the same way.
    np.sqrt(np.rint(np.abs(values, out=values), out=values), out=values)
    return np.minimum(np.rint(values, out=values), np.float32(CLIP), out=values)


def size_of(values: Floats, per_octave: int = 16) -> Floats:
    """About per_octave * log2(1 + values), read from the float's bits so that it is the same everywhere."""
    bits = (values + np.float32(1)).view(np.int32)
    bits -= 127 << 23
    bits >>= 24 - per_octave.bit_length()
    return np.minimum(bits, CLIP, out=bits).astype(np.float32)
