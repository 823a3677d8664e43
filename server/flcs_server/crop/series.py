"""A region's traits over time, read from the store."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from flcs_server.crop import regions, sites
from flcs_server.crop.days import GROWTH_DAYS, Day, Traits, summarise, three_days, values
from flcs_server.span import ALWAYS, Span, iso
from flcs_server.store import Store, StoredFrame
from flcs_server.traits import Light

_PAGE_ROWS = 4000
_FIELDS = "time, frame, light, red, green, blue, plant, pixels, width"
_FROM = "FROM traits WHERE node = ? AND region = ?"
_READINGS = f"SELECT {_FIELDS} {_FROM}"


class Point(NamedTuple):
    time: int
    frame: int
    gcc: float
    rcc: float
    canopy_cover: float
    area_cm2: float | None


class Chart(NamedTuple):
    frames: dict[str, list[Any]]
    """A list for each field of `Point`, of frames in daylight."""
    days: list[Day]
    total: int
    """The frames in daylight, before any were skipped to keep to the limit."""
    left_out: int


def pages(store: Store, node: str, region: int, span: Span = ALWAYS) -> Iterator[tuple[Traits, list[Day]]]:
    """The frames in `span` with their days, a few thousand at a time. A day is the same in any span."""
    key, site = (store.node_id(node), region), sites.get(store, node)
    first, last = site.day(max(span.since, 0)), site.day(min(span.until, ALWAYS.until) - 1)
    start, end = site.midnight(int(three_days(first - GROWTH_DAYS))), _period_end(site, last)
    dates, before = (iso(first * 86_400)[:10], iso(last * 86_400)[:10]), None
    while start < end:
        further = f"SELECT time {_FROM} AND time >= ? ORDER BY time LIMIT 1 OFFSET ?"
        row = store.db.execute(further, (*key, start, _PAGE_ROWS)).fetchone()
        stop = min(end, _period_end(site, site.day(row[0]))) if row else end
        query = f"{_READINGS} AND time >= ? AND time < ? ORDER BY time, frame"
        traits = Traits.of(store.db.execute(query, (*key, start, stop)).fetchall(), site)
        days = summarise(traits, site, before)
        yield (
            traits.take((traits.time >= span.since) & (traits.time < span.until)),
            [day for day in days if dates[0] <= day.date <= dates[1]],
        )
        start, before = stop, days[-1] if days else before


def chart(store: Store, node: str, region: str = "", span: Span = ALWAYS, limit: int = 2000) -> Chart:
    """Every day in `span`, and up to `limit` of its frames, evenly spread."""
    found = list(pages(store, node, regions.named(store, node, region).id, span))
    parts = [traits for traits, _ in found] or [Traits.of([], sites.Site())]
    every = Traits(*map(np.concatenate, zip(*parts, strict=True)))
    (lit,) = np.nonzero(every.light == Light.DAY)
    shown = every.take(lit[np.linspace(0, len(lit) - 1, min(limit, len(lit))).round().astype(int)])
    return Chart(
        _lists(shown), [day for _, days in found for day in days], len(lit), len(every.time) - len(lit)
    )


def latest(store: Store, node: str, region: str | int = "") -> Point | None:
    """The newest frame in daylight. `region` is a name or an id."""
    number = region if isinstance(region, int) else regions.named(store, node, region).id
    rows = store.db.execute(
        f"{_READINGS} AND light = 0 ORDER BY time DESC, frame DESC LIMIT 1", (store.node_id(node), number)
    ).fetchall()
    if not rows:
        return None
    return Point(*(column[0] for column in _lists(Traits.of(rows, sites.get(store, node))).values()))


def of_frame(store: Store, frame: StoredFrame) -> tuple[Light | None, dict[str, Point]]:
    """A frame's light, and a point for each region that it has been measured for, whatever the light."""
    rows = store.db.execute(
        f"SELECT r.name, {_FIELDS} FROM (SELECT 0 AS id, '' AS name UNION ALL "
        "SELECT id, name FROM regions WHERE node = ?1) r CROSS JOIN traits t "
        "WHERE t.node = ?1 AND t.region = r.id AND t.time = ?2 AND t.frame = ?3 ORDER BY r.id",
        (store.node_id(frame.node), frame.time, frame.id),
    ).fetchall()
    traits = Traits.of([row[1:] for row in rows], sites.get(store, frame.node))
    points = zip(rows, *_lists(traits).values(), strict=True)
    return Light(traits.light[0]) if rows else None, {row[0]: Point(*point) for row, *point in points}


def _lists(traits: Traits) -> dict[str, list[Any]]:
    traits = traits._replace(time=traits.time.astype(int))
    return {name: values(getattr(traits, name)) for name in Point._fields}


def _period_end(site: sites.Site, day: int) -> float:
    """A year's last period is short."""
    return site.midnight(int(three_days(int(three_days(day)) + 3)))
