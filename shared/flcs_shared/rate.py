"""The quantiser that a quality asks for. Frames state their own, so this can change without harm to old ones."""

from flcs_shared.body import Quantiser

DEFAULT_QUALITY = 50
T = dict(key=-15, cyc=[(-2,16),(5,8),(3,8),(5,8)])


def quantiser_for(quality: int, age: int) -> Quantiser:
    """`age` counts frames since the key frame. Bits go where later frames will reuse them."""
    level = 119 - quality
    if age == 0:
        return Quantiser(level + T["key"], 0)
    offset, emphasis = T["cyc"][age % len(T["cyc"])]
    return Quantiser(level + offset, emphasis)
