"""Which frames the scrubber offers. The cost follows the length of the answer, not of the node's history."""

from dataclasses import dataclass

from flcs_server.store import Store
from flcs_server.store.schema import LIT
from flcs_server.times import ALWAYS, Span

# Of `frames f`, for the node ?1. A frame that is not yet measured passes for daylight.
_SHOWN = f"""f.node = ?1 AND f.state = 1 AND NOT (?2 AND EXISTS (
    SELECT 1 FROM traits WHERE node = ?1 AND region = 0 AND time = f.time AND frame = f.id AND NOT {LIT}))"""
_STOPS = """SELECT f.id, f.time, f.image_bytes > 0 OR EXISTS (SELECT 1 FROM previews WHERE frame = f.id)
    FROM frames f"""
_IN_SPAN = f"{_SHOWN} AND f.time >= ?3 AND f.time < ?4"

# Each step is ?5 seconds long and starts at a frame, so that a long silence costs one look-up.
_THINNED = f"""
    WITH RECURSIVE walk(id) AS (
        SELECT (SELECT f.id FROM frames f WHERE {_IN_SPAN} ORDER BY f.time LIMIT 1)
        UNION ALL SELECT (
            SELECT f.id FROM frames f WHERE {_SHOWN} AND f.time >= last.time + ?5 AND f.time < ?4
            ORDER BY f.time LIMIT 1
        ) FROM walk JOIN frames last USING (id)
    ) {_STOPS} WHERE f.id IN walk"""


@dataclass(frozen=True)
class Stop:
    """A frame. It is `ready` if its picture is at hand, and need not be rebuilt from its packets."""

    id: int
    time: int
    ready: bool


@dataclass(frozen=True)
class Timeline:
    """Frames in order of time. If not `complete`, they are a selection that has the first and the last."""

    frames: list[Stop]
    complete: bool


def timeline(store: Store, node: str, span: Span, *, daylight: bool, limit: int) -> Timeline:
    key = store.nodes.id(node), daylight, *span
    stops = _stops(store, f"{_STOPS} WHERE {_IN_SPAN} ORDER BY f.time, f.id LIMIT ?5", *key, limit + 1)
    if len(stops) <= limit:
        return Timeline(stops, complete=True)
    first, last = stops[0], newest(store, node, span, daylight=daylight) or stops[-1]
    # Half the places are for the daily previews, which are what is at hand of a distant past.
    days = _stops(
        store, f"{_STOPS} WHERE f.id IN (SELECT frame FROM previews WHERE node = ?1 AND day >= 0 "
        "AND time >= ?2 AND time < ?3) AND NOT f.image_bytes ORDER BY f.time", key[0], *span,
    )  # fmt: skip
    days = days[:: len(days) // (limit // 2) + 1]
    step = (last.time - first.time) // (limit - len(days) - 1) + 1
    chosen = {*_stops(store, _THINNED, *key, step), *days, last}
    return Timeline(sorted(chosen, key=lambda stop: (stop.time, stop.id)), complete=False)


def newest(store: Store, node: str, span: Span = ALWAYS, *, daylight: bool = False) -> Stop | None:
    return _end(store, node, span, daylight, "DESC")


def nearest(store: Store, node: str, time: float, *, daylight: bool) -> Stop | None:
    before = _end(store, node, Span(until=time), daylight, "DESC")
    after = _end(store, node, Span(since=time), daylight, "ASC")
    return min(filter(None, (before, after)), key=lambda stop: abs(stop.time - time), default=None)


def _end(store: Store, node: str, span: Span, daylight: bool, order: str) -> Stop | None:
    query = f"{_STOPS} WHERE {_IN_SPAN} ORDER BY f.time {order}, f.id {order} LIMIT 1"
    return next(iter(_stops(store, query, store.nodes.id(node), daylight, *span)), None)


def _stops(store: Store, query: str, *values: float) -> list[Stop]:
    return [Stop(frame, time, bool(ready)) for frame, time, ready in store.db.execute(query, values)]
