"""Frames as JPEG, and what a camera that sent JPEG would have spent on them."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from flcs_shared.body import Body
from flcs_shared.errors import PacketError
from flcs_shared.images import Rgb

PREVIEW_WIDTH = 640

# The quantiser's level, and the quality at which a JPEG of the reconstruction has the size of a JPEG of the
# original with the same PSNR, from training frames. benchmarks/traits.py checks the estimate.
_LEVELS, _QUALITIES = (40, 60, 80, 100, 120), (96, 88, 62, 21, 8)
_DEFAULT_LEVEL = 78


def encode(rgb: Rgb, quality: int = 85, *, width: int | None = None, **options: Any) -> bytes:
    """A frame wider than `width` is scaled down."""
    image, file = Image.fromarray(rgb), io.BytesIO()
    if width:
        image.thumbnail((width, image.height), Image.Resampling.BILINEAR)
    image.save(file, "JPEG", quality=quality, **options)
    return file.getvalue()


def estimate(rgb: Rgb, body: bytes) -> int:
    """The bytes of a JPEG as good as `rgb`, which was made from `body`, without the original."""
    level = _DEFAULT_LEVEL
    with suppress(PacketError):
        level = Body.from_bytes(body).slices[0].quantiser.level
    return len(encode(rgb, round(float(np.interp(level, _LEVELS, _QUALITIES))), optimize=True))
