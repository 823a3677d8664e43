"""Labels the regions of stored frames with the classifiers that are attached to them.

A region at neighbouring times is very likely the same thing, so its frames are labelled together, joined by
known edges. A label is therefore revised as the next frames arrive.
"""

from __future__ import annotations

import time
from collections import OrderedDict, defaultdict
from contextlib import closing
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flcs_server.classify import labels
from flcs_server.crop import regions
from flcs_server.crop.regions import WHOLE, Region
from flcs_server.crop.traits import Light
from flcs_server.reconstruct.images import Images
from flcs_server.store import Store
from flcs_shared.errors import FlcsError, ModelError
from flcs_shared.images.resize import Rgb, resize
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.console import progress

if TYPE_CHECKING:
    from flcs_model.classify.arrays import Matrix
    from flcs_model.classify.classifier import Classifier

_STEP = 16  # labels, and pictures that they may need described: three seconds of a backbone
_CONTEXT, _REVISED = 4, 2  # frames on each side that are looked at, and that are labelled again
_REMEMBERED = 20_000  # rows of up to 1.6 kB
_CLASSIFIERS = 8
_REST_S = 300


class _Spot(NamedTuple):
    """One region of one frame."""

    time: int
    frame: int
    region: int


_Due = dict[_Spot, list[list[_Spot]]]  # each with its neighbours before and after


class Labeller:
    """Any number may work on one store."""

    def __init__(self, store: Store) -> None:
        self._store, self._db = store, store.db
        self._images = Images(store)
        self._classifier = lru_cache(_CLASSIFIERS)(self._load)
        self._frame = cache(lambda frame: store.frames.select("f.id = ?", frame)[0])  # for one step
        self._rows: OrderedDict[tuple[object, ...], Matrix] = OrderedDict()
        self._resting: dict[int, float] = {}
        self._last_node = 0

    def close(self) -> None:
        self._images.close()

    def step(self) -> int:
        """Label a few regions of the next node that lacks any. Returns how many, which is 0 when none do."""
        first = None
        while (node := self._next_node()) not in (None, first):
            assert node is not None
            first = first or node
            if time.monotonic() >= self._resting.get(node, 0):
                try:
                    return self.advance(node)
                except FlcsError as error:  # such as a backbone that cannot be fetched
                    self._resting[node] = time.monotonic() + _REST_S
                    self._store.nodes.report(self._name(node), "classifier", f"Labels wait. {error}")
        return 0

    def advance(self, node: int) -> int:
        """Label the newest regions that wait. Returns how many."""
        query = "SELECT time, frame, region FROM unlabelled WHERE node = ? "
        newest = self._db.execute(
            query + "ORDER BY time DESC, frame DESC, region DESC LIMIT ?", (node, _STEP)
        )
        waiting = list(map(_Spot._make, newest))
        at_start = labels.attached(self._store, node)
        attached = {region: (classifier, since) for region, classifier, since in at_start}
        shapes = {region.id: region for region in (WHOLE, *regions.of_node(self._store, self._name(node)))}
        self._frame.cache_clear()
        groups: dict[str, _Due] = defaultdict(dict)
        due: list[_Spot] = []
        new: set[_Spot] = set()
        for spot in waiting:
            if spot.region in attached and spot.region in shapes:
                classifier, since = attached[spot.region]
                before, after = sides = self._neighbours(node, spot, since)
                new.update(s for s in (spot, *before, *after) if self._key(classifier, s) not in self._rows)
                if len(new) > _STEP:
                    break
                groups[classifier][spot] = sides
            due.append(spot)
        found = [
            (node, spot.region, spot.time, spot.frame, label, confidence)
            for classifier, spots in groups.items()
            for spot, label, confidence in self._label(classifier, spots, shapes)
        ]
        with transaction(self._db):
            if labels.attached(self._store, node) == at_start:  # Another process may have changed them.
                self._db.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?, ?, ?, ?, ?)", found)
                self._db.executemany(
                    "DELETE FROM unlabelled WHERE node = ? AND time = ? AND frame = ? AND region = ?",
                    [(node, *spot) for spot in due],
                )
                self._db.execute("DELETE FROM problems WHERE node = ? AND kind = 'classifier'", (node,))
        return len(due)

    def _label(self, classifier: str, due: _Due, shapes: dict[int, Region]) -> list[tuple[_Spot, str, float]]:
        from flcs_model.classify.graphs import time_edges

        seen, written = set(due), set(due)
        for sides in due.values():
            for side in sides:
                seen.update(side)
                written.update(side[:_REVISED])
        rows = self._describe(classifier, sorted(seen), shapes)
        if not rows:
            return []
        edges = time_edges([spot.region for spot in rows], [spot.time for spot in rows])
        prediction = self._classifier(classifier).label(np.array(list(rows.values())), edges)
        answers = zip(rows, prediction.labels, prediction.confidence, strict=True)
        return [answer for answer in answers if answer[0] in written]

    def _neighbours(self, node: int, spot: _Spot, since: float) -> list[list[_Spot]]:
        """The region's frames in daylight before this one and after it, nearest first."""
        query = (
            "SELECT time, frame, region FROM traits WHERE node = ? AND (time, frame) {0} (?, ?) "
            "AND region = ? AND +time >= ? AND light = ? ORDER BY time {1}, frame {1} LIMIT ?"
        )
        values = node, *spot, since, Light.DAY, _CONTEXT
        sides = (self._db.execute(query.format(*side), values) for side in (("<", "DESC"), (">", "ASC")))
        return [list(map(_Spot._make, side)) for side in sides]

    def _describe(
        self, classifier: str, spots: list[_Spot], shapes: dict[int, Region]
    ) -> dict[_Spot, Matrix]:
        """The rows of those spots that have an image. `spots` are in order of time."""
        keys = {spot: self._key(classifier, spot) for spot in spots}
        describe = self._classifier(classifier).describe
        image = lru_cache(1)(self._images.get)
        cuts = {
            s: _cut(image(self._frame(s.frame)), shapes[s.region]) for s in spots if keys[s] not in self._rows
        }
        if new := {keys[spot]: cut for spot, cut in cuts.items() if cut is not None}:
            self._rows.update(zip(new, describe(list(new.values())), strict=True))
        rows = {spot: self._rows[key] for spot, key in keys.items() if key in self._rows}
        for spot in rows:
            self._rows.move_to_end(keys[spot])
        while len(self._rows) > _REMEMBERED:
            self._rows.popitem(last=False)
        return rows

    def _key(self, classifier: str, spot: _Spot) -> tuple[object, ...]:
        frame = self._frame(spot.frame)
        return classifier, spot, frame.model, frame.refine

    def _load(self, classifier: str) -> Classifier:
        from flcs_model.classify.classifier import Classifier
        from flcs_model.classify.features import BackboneFeatures

        row = self._db.execute("SELECT data FROM classifiers WHERE id = ?", (classifier,)).fetchone()
        if row is None:
            raise ModelError("The node's classifier is no longer in the store. Attach it again.")
        loaded = Classifier.from_bytes(row[0])
        if isinstance(loaded.features, BackboneFeatures):
            loaded.features.cache = None  # A stored frame is seen once, and would only push out examples.
        return loaded

    def _next_node(self) -> int | None:
        after = "SELECT min(node) FROM unlabelled WHERE node > ?"
        node: int | None = self._db.execute(
            f"SELECT coalesce(({after}), ({after}))", (self._last_node, 0)
        ).fetchone()[0]
        self._last_node = node or 0
        return node

    def _name(self, node: int) -> str:
        return str(self._db.execute("SELECT name FROM nodes WHERE id = ?", (node,)).fetchone()[0])


def _cut(rgb: Rgb | None, region: Region) -> Rgb | None:
    """At the size at which an example's file is read."""
    cut = None if rgb is None else region.shape.cut(rgb)
    return resize(cut.copy()) if cut is not None and cut.size else None


def catch_up(store: Store, node: str) -> None:
    """Give the node all the labels that it lacks, whether or not `listen` is doing the same."""
    with closing(Labeller(store)) as labeller:
        while waiting := labels.waiting(store, node):
            for _ in progress(range(0, waiting, _STEP), "Labelling"):
                if not labeller.advance(store.nodes.id(node)):
                    break
