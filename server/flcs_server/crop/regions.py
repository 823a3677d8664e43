"""A node's named regions in the store.

One that is redrawn gets a new id, and its history is measured again. One that is renamed keeps both, and its
classifier follows it by the trigger `region_renamed`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from flcs_server.crop.outlines import MAX_REGIONS, check_name
from flcs_server.crop.shapes import Point, Shape
from flcs_server.store import Store
from flcs_shared.errors import InputError
from flcs_shared.storage.sqlite import transaction


@dataclass(frozen=True)
class Region:
    id: int
    name: str
    shape: Shape
    cell: str | None = None
    """The name that its grid gave it, if it has another now."""


@dataclass(frozen=True)
class Grid:
    """`cells` gives the name of the region at each place, such as A1, that has one."""

    name: str
    rows: int
    columns: int
    corners: list[Point]
    cells: dict[str, str]


class ConflictError(InputError):
    """An edit that would overwrite what its author has not seen."""


Change = tuple[Region | None, Region | None]
"""A region before and after. None says that it is not there."""

_CELL = re.compile(r"(?:(.*) )?(([A-Z]{1,3})([1-9][0-9]{0,3}))")


WHOLE = Region(0, "", Shape())
"""The whole frame, which every node has. It is not in the table."""

# For the queries of other tables' owners.
WITH_WHOLE = "(SELECT 0 AS id, '' AS name UNION ALL SELECT id, name FROM regions WHERE node = ?1)"
"""The ids and names of the regions of the node ?1, with the whole frame."""
STILL_THERE = "(?2 = 0 OR EXISTS (SELECT 1 FROM regions WHERE id = ?2))"
"""The region ?2 has not been removed."""

Cursor = tuple[int, int]
"""The time and id of the last frame for which a new region has been measured."""


def of_node(store: Store, node: str) -> list[Region]:
    """The node's named regions, oldest first."""
    return _select(store, "node = ? ORDER BY id", store.nodes.id(node))


def _select(store: Store, clause: str, *values: object) -> list[Region]:
    rows = store.db.execute(f"SELECT id, name, polygon, mask, cell FROM regions WHERE {clause}", values)
    return [
        Region(number, name, Shape(polygon and tuple(map(tuple, json.loads(polygon))), mask), cell)
        for number, name, polygon, mask, cell in rows
    ]


def named(store: Store, node: str, name: str) -> Region:
    """The region called `name`, or the whole frame for an empty one."""
    node_id = store.nodes.id(node)
    for region in _select(store, "node = ? AND name = ?", node_id, check_name(name)) if name else [WHOLE]:
        return region
    raise InputError(f"{node} has no region {name!r}. `flcs-server region list {node}` shows those it has.")


def measuring(store: Store, node: str, name: str | None = None) -> bool:
    """Whether the history of this region, or of any of the node's, is still being measured."""
    query = "SELECT 1 FROM regions WHERE node = ? AND after_time NOT NULL AND name = coalesce(?, name)"
    return store.db.execute(query, (store.nodes.id(node), name)).fetchone() is not None


def node_behind(store: Store) -> int | None:
    """The id of a node with a region whose history is still being measured."""
    row = store.db.execute("SELECT node FROM regions WHERE after_time NOT NULL LIMIT 1").fetchone()
    return row[0] if row else None


def cursors(store: Store, node_id: int) -> dict[int, Cursor]:
    """By the id of each region whose history is still being measured."""
    query = "SELECT id, after_time, after_frame FROM regions WHERE node = ? AND after_time NOT NULL"
    return {row[0]: row[1:] for row in store.db.execute(query, (node_id,))}


def move_cursors(store: Store, ids: list[int], old: Cursor, new: Cursor | None) -> None:
    """None says that all is measured. A cursor that another process has moved stays where it is."""
    store.db.executemany(
        "UPDATE regions SET after_time = ?, after_frame = ? "
        "WHERE id = ? AND after_time = ? AND after_frame = ?",
        [(*(new or (None, None)), region, *old) for region in ids],
    )


def revision(store: Store, node_id: int) -> object:
    """It changes with the node's regions, and again once their history is measured."""
    query = "SELECT total(id), group_concat(name), count(after_time) > 0 FROM regions WHERE node = ?"
    return store.db.execute(query, (node_id,)).fetchone()


def frame_size(store: Store, node: str) -> tuple[int, int] | None:
    """The size of the node's latest reconstructed frame."""
    latest = store.frames.last_reconstructed(node)
    return (latest.width or 0, latest.height or 0) if latest else None


def grids(known: Sequence[Region]) -> list[Grid]:
    """Regions are a grid if they were named as its cells, and most of them lie as its cells do."""
    named_alike: dict[str, dict[re.Match[str], Region]] = defaultdict(dict)
    for region in known:
        if place := _CELL.fullmatch(region.cell or region.name):
            named_alike[place[1] or ""][place] = region
    return [grid for name, cells in named_alike.items() if (grid := _fitted(name, cells))]


def _fitted(name: str, cells: dict[re.Match[str], Region]) -> Grid | None:
    square, knots, points = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float), [], []
    for place, region in cells.items():
        if len(polygon := region.shape.polygon or ()) == 4:
            row = sum((ord(letter) - ord("@")) * 26**power for power, letter in enumerate(place[3][::-1]))
            knots.append(square + np.array([int(place[4]) - 1, row - 1]))
            points.append(np.array(polygon))
    if len(knots) < 2:
        return None
    warp, fits = cv2.findHomography(np.concatenate(knots), np.concatenate(points), cv2.RANSAC, 1e-4)
    if warp is None or fits.mean() < 0.7:
        return None
    columns, rows = map(int, np.max(knots, (0, 1)))
    corners = cv2.perspectiveTransform(square[None] * (columns, rows), warp)[0].clip(0, 1).round(5).tolist()
    names = {place[2]: region.name for place, region in cells.items()}
    return Grid(name, rows, columns, [(x, y) for x, y in corners], names)


def save(store: Store, node: str, shapes: Mapping[str, Shape], *, grid: str | None = None) -> None:
    """Add the regions, each in place of any that has its name. All are saved, or none.

    If they are the cells of `grid`, they take the place of all of an earlier grid of that name. A cell that
    was renamed keeps its name.
    """
    shapes = {check_name(name): shape for name, shape in shapes.items()}
    with transaction(store.db):
        known, cells = {region.name: region for region in of_node(store, node)}, {}
        for found in grids(list(known.values())) if grid is not None else ():
            if check_name(f"{found.name} A1") == check_name(f"{grid} A1"):
                cells = {known[name].cell or name: known[name] for name in found.cells.values()}
        changes: list[Change] = [(old, None) for name, old in cells.items() if name not in shapes]
        for name, shape in shapes.items():
            old = cells.get(name) or known.get(name)
            changes.append((old, replace(old or Region(0, name, shape), shape=shape)))
        edit(store, node, changes)


def edit(store: Store, node: str, changes: Sequence[Change]) -> None:
    """Make all the changes, or none. The same changes with before and after swapped undo them.

    Each region must still be as its change says it was, and each new name must be free.
    """
    with transaction(store.db):
        node_id, known = store.nodes.id(node), {region.name: region for region in of_node(store, node)}
        for old, new in sorted(changes, key=lambda change: change[1] is not None):  # Removals free names.
            if old and replace(known.pop(old.name, WHOLE), id=old.id) != old:
                raise ConflictError(f"{old.name!r} has been changed or removed elsewhere.")
            if new and known.setdefault(new.name, new) is not new:
                raise ConflictError(f"There is already a region called {new.name!r}. Choose another name.")
            _apply(store, node_id, old, new)
        if len(known) > MAX_REGIONS:
            raise InputError(f"A node can have up to {MAX_REGIONS:,} regions. Remove some first.")


def _apply(store: Store, node_id: int, old: Region | None, new: Region | None) -> None:
    if old and new:
        rename = "UPDATE regions SET name = ?, cell = ? WHERE node = ? AND name = ?"
        store.db.execute(rename, (new.name, new.cell, node_id, old.name))
        if old.shape == new.shape:
            return
    if old:
        store.db.execute("DELETE FROM regions WHERE node = ? AND name = ?", (node_id, (new or old).name))
    if new:
        store.db.execute(
            "INSERT INTO regions (node, name, polygon, mask, cell) VALUES (?, ?, ?, ?, ?)",
            (
                node_id,
                new.name,
                new.shape.polygon and json.dumps(new.shape.polygon),
                new.shape.mask,
                new.cell,
            ),
        )


def remove(store: Store, node: str, *names: str) -> None:
    """Forget regions and their traits. All go, or none."""
    with transaction(store.db):
        for region in [named(store, node, name) for name in names]:
            if region is WHOLE:
                raise InputError("The whole frame cannot be removed. Give the name of a region.")
            store.db.execute("DELETE FROM regions WHERE id = ?", (region.id,))
