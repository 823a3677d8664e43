"""JPEG previews that outlast the image cache, and what a camera that sent JPEG would have spent.

A node has a preview of each day's frame nearest noon, and of its latest frame that is lit.
"""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from flcs_server.crop.sites import Site
from flcs_server.store import Store
from flcs_shared.codec.body import Body
from flcs_shared.errors import PacketError
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.text import DAY_S

PREVIEW_WIDTH = 640

# The quantiser's level, and the quality at which a JPEG of the reconstruction has the size of a JPEG of the
# original with the same PSNR, from training frames. benchmarks/traits.py checks the estimate.
_LEVELS, _QUALITIES = (40, 60, 80, 100, 120), (96, 88, 62, 21, 8)
_DEFAULT_LEVEL = 78

LATEST = -1
"""In place of a day."""


def to_jpeg(rgb: Rgb, quality: int = 85, *, width: int | None = None, **options: Any) -> bytes:
    """A frame wider than `width` is scaled down."""
    image, file = Image.fromarray(rgb), io.BytesIO()
    if width:
        image.thumbnail((width, image.height), Image.Resampling.BILINEAR)
    image.save(file, "JPEG", quality=quality, **options)
    return file.getvalue()


def jpeg_bytes(rgb: Rgb, body: bytes) -> int:
    """The bytes of a JPEG as good as `rgb`, which was made from `body`, without the original."""
    level = _DEFAULT_LEVEL
    with suppress(PacketError):
        level = Body.from_bytes(body).slices[0].quantiser.level
    return len(to_jpeg(rgb, round(float(np.interp(level, _LEVELS, _QUALITIES))), optimize=True))


def wanted(store: Store, node: int, site: Site, frame: int, time: int) -> list[int]:
    """The days whose preview this frame should be."""
    day = site.day(time)
    noon = site.midnight(day) + DAY_S / 2
    query = "SELECT day, time, frame FROM previews WHERE node = ? AND day IN (?, ?)"
    kept = {row[0]: row[1:] for row in store.db.execute(query, (node, day, LATEST))}
    newest = LATEST not in kept or (time, frame) >= kept[LATEST]
    nearest = day not in kept or abs(time - noon) <= abs(kept[day][0] - noon)
    return [LATEST] * newest + [day] * nearest


def keep(store: Store, node: int, days: list[int], frame: int, time: int, jpeg: bytes) -> None:
    store.db.executemany(
        "INSERT OR REPLACE INTO previews VALUES (?, ?, ?, ?, ?)",
        [(node, day, frame, time, jpeg) for day in days],
    )


def of_frame(store: Store, frame: int) -> bytes | None:
    row = store.db.execute("SELECT jpeg FROM previews WHERE frame = ?", (frame,)).fetchone()
    return bytes(row[0]) if row else None


def latest(store: Store, node: int) -> tuple[int, int] | None:
    """The id and time of the latest frame that is lit or, if there has been none, of the latest."""
    found: tuple[int, int] | None = (
        store.db.execute(
            "SELECT frame, time FROM previews WHERE node = ? AND day = ?", (node, LATEST)
        ).fetchone()
        or store.db.execute(
            "SELECT frame, time FROM traits WHERE node = ? AND region = 0 ORDER BY time DESC LIMIT 1", (node,)
        ).fetchone()
    )
    return found
