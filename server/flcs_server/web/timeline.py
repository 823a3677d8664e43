"""Which frames the scrubber offers. The cost follows the length of the answer, not of the node's history."""

from dataclasses import dataclass

from flcs_server.crop import previews
from flcs_server.crop.previews import Stop
from flcs_server.store import Store
from flcs_server.times import ALWAYS, Span


@dataclass(frozen=True)
class Timeline:
    """Frames in order of time. If not `complete`, they are a selection that has the first and the last."""

    frames: list[Stop]
    complete: bool


def timeline(store: Store, node: str, span: Span, *, daylight: bool, limit: int) -> Timeline:
    node_id = store.nodes.id(node)
    stops = previews.stops(store, node_id, span, daylight, limit + 1)
    if len(stops) <= limit:
        return Timeline(stops, complete=True)
    first, last = stops[0], newest(store, node, span, daylight=daylight) or stops[-1]
    # Half the places are for the daily previews, which are what is at hand of a distant past.
    days = previews.daily_stops(store, node_id, span)
    days = days[:: len(days) // (limit // 2) + 1]
    step = (last.time - first.time) // (limit - len(days) - 1) + 1
    chosen = {*previews.spaced_stops(store, node_id, span, daylight, step), *days, last}
    return Timeline(sorted(chosen, key=lambda stop: (stop.time, stop.id)), complete=False)


def oldest(store: Store, node: str, span: Span) -> Stop | None:
    return next(iter(previews.stops(store, store.nodes.id(node), span, False, 1)), None)


def newest(store: Store, node: str, span: Span = ALWAYS, *, daylight: bool = False) -> Stop | None:
    return next(iter(previews.stops(store, store.nodes.id(node), span, daylight, 1, backwards=True)), None)


def nearest(store: Store, node: str, time: float, *, daylight: bool) -> Stop | None:
    node_id = store.nodes.id(node)
    before = previews.stops(store, node_id, Span(until=time), daylight, 1, backwards=True)
    after = previews.stops(store, node_id, Span(since=time), daylight, 1)
    return min(before + after, key=lambda stop: abs(stop.time - time), default=None)
