"""JPEG previews that outlast the image cache: each day's frame nearest noon, and the latest that is lit."""

from flcs_server.crop.sites import Site
from flcs_server.span import DAY_S
from flcs_server.store import Store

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
