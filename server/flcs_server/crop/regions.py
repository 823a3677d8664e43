"""A node's named regions in the store. A changed one gets a new id, and its history is measured again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from flcs_server.crop.outlines import MAX_REGIONS, check_name, is_cell
from flcs_server.crop.shapes import Shape
from flcs_server.store import Store
from flcs_shared.errors import InputError
from flcs_shared.storage.sqlite import transaction


@dataclass(frozen=True)
class Region:
    id: int
    name: str
    shape: Shape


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
    rows = store.db.execute(f"SELECT id, name, polygon, mask FROM regions WHERE {clause}", values)
    return [
        Region(number, name, Shape(polygon and tuple(map(tuple, json.loads(polygon))), mask))
        for number, name, polygon, mask in rows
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
    query = "SELECT total(id), count(after_time) > 0 FROM regions WHERE node = ?"
    return store.db.execute(query, (node_id,)).fetchone()


def frame_size(store: Store, node: str) -> tuple[int, int] | None:
    """The size of the node's latest reconstructed frame."""
    latest = store.frames.last_reconstructed(node)
    return (latest.width or 0, latest.height or 0) if latest else None


def save(store: Store, node: str, shapes: Mapping[str, Shape], *, grid: str | None = None) -> None:
    """Add the regions, each in place of any that has its name. All are saved, or none.

    If they are the cells of `grid`, they take the place of all of an earlier grid of that name.
    """
    shapes = {check_name(name): shape for name, shape in shapes.items()}
    with transaction(store.db):
        node_id, known = store.nodes.id(node), {region.name: region for region in of_node(store, node)}
        if grid is not None and check_name(f"{grid} A1") in known:
            remove(store, node, *(name for name in known.keys() - shapes.keys() if is_cell(name, grid)))
            known = {region.name: region for region in of_node(store, node)}
        if len(known.keys() | shapes.keys()) > MAX_REGIONS:
            raise InputError(f"A node can have up to {MAX_REGIONS:,} regions. Remove some first.")
        for name, shape in shapes.items():
            if name in known and known[name].shape == shape:
                continue
            store.db.execute("DELETE FROM regions WHERE node = ? AND name = ?", (node_id, name))
            store.db.execute(
                "INSERT INTO regions (node, name, polygon, mask) VALUES (?, ?, ?, ?)",
                (node_id, name, shape.polygon and json.dumps(shape.polygon), shape.mask),
            )


def remove(store: Store, node: str, *names: str) -> None:
    """Forget regions and their traits. All go, or none."""
    with transaction(store.db):
        for region in [named(store, node, name) for name in names]:
            if region is WHOLE:
                raise InputError("The whole frame cannot be removed. Give the name of a region.")
            store.db.execute("DELETE FROM regions WHERE id = ?", (region.id,))
