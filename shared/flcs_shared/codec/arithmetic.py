"""An arithmetic coder whose writer has no loop. A symbol is the interval [start, start + size) of [0, total).

The interval's width is a float64, multiplied by size / total and a shade less for each symbol. IEEE
multiplication gives the same bits everywhere, and the widths do not depend on the starts, so the writer gets
them all from one cumulative product. The code is then a sum of shifted integers.
"""

from math import frexp

import numpy as np

from flcs_shared.codec.layout import Ints
from flcs_shared.errors import PacketError

_SHADE = 1 - 2.0**-20  # covers the rounding of width // total, for totals up to 2**31
_BITS = 53
_PADDING = 24  # zero bytes that a reader may take past the end


class SymbolWriter:
    def __init__(self) -> None:
        self._width, self._depth = _SHADE, 0  # the interval is _width / 2**_depth wide
        self._low, self._places = 0, 0  # and starts at _low / 2**_places

    def write(self, starts: Ints, sizes: Ints, totals: Ints) -> None:
        shares = sizes / totals * _SHADE
        # Powers of two keep the product in range and change none of its bits.
        lifts = np.concatenate([[0], np.cumsum(-np.log2(shares))]).astype(np.int32)
        widths = np.cumprod(np.concatenate([[self._width], np.ldexp(shares, np.diff(lifts))]))
        fractions, exponents = np.frexp(widths)
        depths = lifts.astype(np.int64) - exponents + self._depth
        offsets = (fractions[:-1] * 2.0**_BITS).astype(np.int64) // totals * starts

        # An offset's last bit lies depth + _BITS places after the point. Add them up in 16-bit words.
        last, first = depths[:-1] + _BITS, self._depth // 16
        word, lift = ((last + 15) >> 4) - first, -last & 15
        ends = np.flatnonzero(np.diff(word, append=word[-1] + 1) != 0)
        words = np.zeros(int(depths[-1]) // 16 - first + 6, np.int64)
        for place, part in ((0, offsets & 0xFFFFFFFF), (2, offsets >> 32)):
            words[word[ends] - place] += np.diff(np.cumsum(part << lift)[ends], prepend=0)
        added = sum(int.from_bytes((words >> bit).astype(">u2").tobytes()) << bit for bit in (0, 16, 32, 48))
        places = 16 * (first + len(words) - 1)
        self._low, self._places = (self._low << places - self._places) + added, places
        self._width, self._depth = float(fractions[-1]), int(depths[-1])

    def finish(self) -> bytes:
        length = self._depth // 8 + 1  # a unit of the last byte is no more than the final width
        return (-(-self._low >> self._places - 8 * length)).to_bytes(length)


class SymbolReader:
    """Call `slot`, find the symbol whose interval holds it, then `take` that interval."""

    def __init__(self, data: bytes) -> None:
        self._data = data + bytes(_PADDING)
        self._next = 8
        self._code = int.from_bytes(self._data[:8])
        self._spare = 64 - _BITS  # bits of the code below the width's last
        self._width = _SHADE
        self._total = self._unit = 1

    def slot(self, total: int) -> int:
        self._total = total
        self._unit = int(self._width * 2.0**_BITS) // total << self._spare
        slot = self._code // self._unit
        if slot >= total:
            raise PacketError("the frame's coded data is damaged")
        return slot

    def take(self, start: int, size: int) -> None:
        self._code -= self._unit * start
        self._width, exponent = frexp(self._width * (size / self._total * _SHADE))
        self._spare += exponent
        if self._spare < 0:
            word = self._data[self._next : self._next + 8]
            if len(word) < 8:
                raise PacketError("the frame's coded data ends too soon")
            self._code = self._code << 64 | int.from_bytes(word)
            self._spare += 64
            self._next += 8
