"""The quantiser that a quality asks for. Each frame states its own, so a change here harms no old frame."""

from flcs_shared.body import Quantiser

DEFAULT_QUALITY = 50
DEFAULT_KEY_INTERVAL = 256
_LEVEL_AT_ZERO = 126
_KEY_OFFSET = -14
_CYCLE = ((-4, 10), (4, 4), (2, 5), (4, 4))  # for four frames in turn: the level's offset, and the emphasis


def quantiser_for(quality: int, age: int) -> Quantiser:
    """`age` counts frames since the key frame. Bits go where later frames will reuse them."""
    level = _LEVEL_AT_ZERO - quality
    if age == 0:
        return Quantiser(level + _KEY_OFFSET, 0)
    offset, emphasis = _CYCLE[age % len(_CYCLE)]
    return Quantiser(level + offset, emphasis)
