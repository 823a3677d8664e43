"""Fits what the camera saw into an audit's bytes: a sketch of the whole frame, and a JPEG of all or part."""

import io
import math
import random

from PIL import Image

from flcs_shared.body import MIN_SIDE
from flcs_shared.images import Rgb
from flcs_shared.layout import BLOCK
from flcs_shared.sketch import SIZES, sketch

Box = tuple[int, int, int, int]  # left, top, width, height

_QUALITIES = (90, 80)  # the second is for a later frame of a run, if it outgrows the room
_SKETCH_SHARE = 1 / 8
_MARGIN = 0.9


def choose_box(rgb: Rgb, room: int, seed: bytes) -> Box | None:
    """The whole frame if it fits, else a large crop at a random place on the grid of blocks, else None."""
    chance, room = random.Random(seed), room - 2 * _sums(room * _SKETCH_SHARE)
    full_height, full_width = rgb.shape[:2]
    box = 0, 0, full_width, full_height
    while (size := len(_jpeg(rgb, box, _QUALITIES[0]))) > room:
        if max(box[2:]) == MIN_SIDE:
            return None
        scale = math.sqrt(max(_MARGIN * room, 0) / size)
        width, height = (max(int(side * scale) // BLOCK * BLOCK, MIN_SIDE) for side in box[2:])
        left, top = (
            chance.randrange(0, rest + 1, BLOCK) for rest in (full_width - width, full_height - height)
        )
        box = left, top, width, height
    return box


def testify(rgb: Rgb, box: Box | None, room: int, seed: bytes) -> tuple[bytes, bytes]:
    """A sketch and a JPEG of at most `room` bytes together. With no JPEG, the sketch has all the room."""
    sums = _sums(room * _SKETCH_SHARE)
    for quality in _QUALITIES:
        if box and len(jpeg := _jpeg(rgb, box, quality)) <= room - 2 * sums:
            return sketch(rgb, sums, seed), jpeg
    return sketch(rgb, _sums(room), seed), b""


def _sums(room: float) -> int:
    return next((sums for sums in SIZES if 2 * sums <= room), SIZES[-1])


def _jpeg(rgb: Rgb, box: Box, quality: int) -> bytes:
    left, top, width, height = box
    out = io.BytesIO()
    image = Image.fromarray(rgb[top : top + height, left : left + width])
    image.save(out, "JPEG", quality=quality, subsampling="4:4:4")
    return out.getvalue()
