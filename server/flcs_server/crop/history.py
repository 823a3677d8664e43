"""A region's readings in the store, and tallies of its past days, which spare a chart reading them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flcs_server.crop import sites
from flcs_server.crop.days import TALLY, Column, Traits, scaled, tally, three_days
from flcs_server.crop.sites import Site
from flcs_server.store import Store
from flcs_shared.storage.sqlite import transaction

Key = tuple[int, int]
"""The ids of a node and a region."""

FIELDS = "time, frame, light, red, green, blue, plant, pixels, width"
_KEY = "node = ?1 AND region = ?2"
FROM = f"FROM traits WHERE {_KEY}"

_PAGE_ROWS = 4000
_TALLY = ", ".join(TALLY)


def pages(store: Store, key: Key, site: Site, first: int, last: int) -> Iterator[tuple[int, Traits]]:
    """The three-day periods from day `first` to day `last`, a few thousand frames at a time.

    Each page comes with the day after it.
    """
    start, end = int(three_days(first)), _next_period(last)
    while start < end:
        further = f"SELECT time {FROM} AND time >= ?3 ORDER BY time LIMIT 1 OFFSET ?4"
        row = store.db.execute(further, (*key, site.midnight(start), _PAGE_ROWS)).fetchone()
        stop = min(end, _next_period(site.day(row[0]))) if row else end
        query = f"SELECT {FIELDS} {FROM} AND time >= ?3 AND time < ?4 ORDER BY time, frame"
        rows = store.db.execute(query, (*key, site.midnight(start), site.midnight(stop)))
        yield stop, Traits.of(rows.fetchall(), site)
        start = stop


def tallies(store: Store, key: Key, site: Site, first: int, last: int) -> Column:
    """Of the days from `first` to `last`. Those that are not in the store are worked out."""
    fresh = max(_first_untallied(store, key, site), first)
    query = (
        f"SELECT {_TALLY} FROM tallies WHERE node = ? AND region = ? AND day >= ? AND day < ? ORDER BY day"
    )
    kept = store.db.execute(query, (*key, first, min(fresh, last + 1))).fetchall()
    rest = [tally(traits, site) for _, traits in pages(store, key, site, fresh, last)]
    found = np.concatenate([scaled(np.array(kept, float).reshape(-1, len(TALLY)), site), *rest])
    return np.asarray(found[(found[:, 0] >= first) & (found[:, 0] <= last)])


def advance(store: Store, node: int | None = None) -> bool:
    """Tally a page of past days, or drop one of a removed region. False if `node`, or all, have none."""
    due = store.db.execute(
        "SELECT node, region, name FROM tallied CROSS JOIN nodes ON id = node "
        "WHERE due AND node = coalesce(?, node) LIMIT 1",
        (node,),
    ).fetchall()
    for node_id, region, name in due:
        with transaction(store.db):
            if region and not store.db.execute("SELECT 1 FROM regions WHERE id = ?", (region,)).fetchone():
                _drop_page(store, (node_id, region))
            else:
                _tally_page(store, (node_id, region), replace(sites.get(store, name), width_cm=1))
    return bool(due)


def _tally_page(store: Store, key: Key, site: Site) -> None:
    (newest,) = store.db.execute(f"SELECT max(time) {FROM}", key).fetchone()
    start = stop = _first_untallied(store, key, site)
    end = int(three_days(site.day(newest or 0)))
    if page := next(pages(store, key, site, start, end - 1), None):
        stop, traits = page
        store.db.execute(f"DELETE FROM tallies WHERE {_KEY} AND day >= ?3 AND day < ?4", (*key, start, stop))
        store.db.executemany(
            f"INSERT INTO tallies (node, region, {_TALLY}) VALUES (?, ?{', ?' * len(TALLY)})",
            [(*key, *row) for row in tally(traits, site).tolist()],
        )
    store.db.execute(
        f"UPDATE tallied SET until = ?3, utc_offset = ?4, due = ?5 WHERE {_KEY}",
        (*key, site.midnight(stop), site.utc_offset, stop < end),
    )


def _drop_page(store: Store, key: Key) -> None:
    page = f"SELECT max(time) FROM (SELECT time {FROM} ORDER BY time LIMIT ?3)"
    if not store.db.execute(f"DELETE {FROM} AND time <= ({page})", (*key, _PAGE_ROWS)).rowcount:
        for table in ("tallies", "tallied"):
            store.db.execute(f"DELETE FROM {table} WHERE {_KEY}", key)


def _first_untallied(store: Store, key: Key, site: Site) -> int:
    query = "SELECT until FROM tallied WHERE node = ? AND region = ? AND utc_offset = ?"
    (until,) = store.db.execute(query, (*key, site.utc_offset)).fetchone() or (0,)
    return int(three_days(site.day(until)))


def _next_period(day: int) -> int:
    """A year's last period is short."""
    return int(three_days(int(three_days(day)) + 3))
