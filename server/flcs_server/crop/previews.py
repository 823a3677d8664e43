"""JPEG previews that outlast the image cache: each day's frame nearest noon, and the latest in daylight."""

import io
from contextlib import closing

import numpy as np
from PIL import Image

from flcs_server import archive
from flcs_server.crop import jpeg as coding
from flcs_server.crop.sites import Site
from flcs_server.span import ALWAYS, DAY_S, Span
from flcs_server.store import Store
from flcs_shared.errors import InputError

LATEST = -1
"""In place of a day."""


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
    """The id and time of the latest frame in daylight or, if there has been none, of the latest."""
    found: tuple[int, int] | None = (
        store.db.execute(
            "SELECT frame, time FROM previews WHERE node = ? AND day = ?", (node, LATEST)
        ).fetchone()
        or store.db.execute(
            "SELECT frame, time FROM traits WHERE node = ? AND region = 0 ORDER BY time DESC LIMIT 1", (node,)
        ).fetchone()
    )
    return found


def timeline(store: Store, node: str, span: Span = ALWAYS, limit: int = 2000) -> list[tuple[int, int]]:
    """The id and time of up to `limit` frames in daylight that need no rebuilding, evenly spread in time.

    It looks up one frame for each step of time, so its cost does not grow with the node's history.
    """
    node_id = store.node_id(node)
    lit = (
        "SELECT t.frame FROM traits t CROSS JOIN frames f ON f.id = t.frame WHERE t.node = ?1 AND t.region = 0 "
        "AND t.light = 0 AND f.image_bytes > 0 AND t.time >= {} AND t.time < {} ORDER BY t.time {} LIMIT {}"
    )
    with_times = "SELECT id, time FROM frames WHERE id IN ({})"
    found = store.db.execute(
        with_times.format(lit.format("?2", "?3", "DESC", limit)), (node_id, *span)
    ).fetchall()
    if len(found) == limit:
        oldest = "SELECT min(time) FROM traits WHERE node = ? AND region = 0 AND time >= ?"
        (first,) = store.db.execute(oldest, (node_id, span.since)).fetchone()
        newest = max(found, key=lambda frame: frame[::-1])
        steps = (
            "WITH RECURSIVE steps(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM steps WHERE n + 2 < ?4) "
            f"SELECT ({lit.format('?2 + n * ?3', '?2 + (n + 1) * ?3', '', 1)}) FROM steps"
        )
        step = (newest[1] - first) / max(limit - 1, 1)
        found = [newest, *store.db.execute(with_times.format(steps), (node_id, first, step, limit))]
    query = "SELECT frame, time FROM previews WHERE node = ? AND time >= ? AND time < ?"
    frames = sorted({*found, *store.db.execute(query, (node_id, *span))}, key=lambda frame: frame[::-1])
    spread = np.linspace(len(frames) - 1, 0, min(limit, len(frames))).round().astype(int)
    return [frames[index] for index in spread[::-1]]


def picture(store: Store, frame: int, width: int = coding.PREVIEW_WIDTH) -> bytes:
    """A JPEG at most `width` wide. A frame that is not in the `timeline` may take seconds to rebuild."""
    found = store.select("f.id = ? AND f.state != 4", frame)
    if not found:
        raise InputError(f"There is no frame {frame}.")
    preview = of_frame(store, frame)
    if preview and (width <= coding.PREVIEW_WIDTH or not found[0].image_bytes):
        image = Image.open(io.BytesIO(preview))
        if image.width <= width:
            return preview
        image.draft("RGB", (width, 1))
        return coding.encode(np.asarray(image), width=width)
    with closing(archive.Images(store)) as images:
        if (rgb := images.get(found[0])) is None:
            raise InputError(f"Frame {frame} cannot be decoded. `flcs-server status` says why.")
    return coding.encode(rgb, width=width)
