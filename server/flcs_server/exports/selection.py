"""The frames that an export takes."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from flcs_server.crop import traits
from flcs_server.reconstruct.images import Images
from flcs_server.store import Store, StoredFrame
from flcs_server.store.schema import LIT
from flcs_server.times import ALWAYS, Span, iso
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb

_NIGHT = f"SELECT {{}} FROM traits WHERE node = ? AND region = 0 AND NOT {LIT} AND {{}}"


class Selection:
    """A node's frames with their images, in order of time. Without `nights`, only those that are lit."""

    def __init__(self, store: Store, node: str, span: Span = ALWAYS, *, nights: bool = True) -> None:
        self._store, self._node, self._span, self._nights = store, node, span, nights
        self.given = self.failed = 0
        """So far: the frames given, and those that could not be decoded."""
        within = (store.nodes.id(node), *span)
        (self._count,) = store.db.execute(
            "SELECT count(*) FROM frames WHERE node = ? AND time >= ? AND time < ? AND state != 4", within
        ).fetchone()
        if not self._count:
            raise InputError(_nothing(store, node))
        if not nights:
            query = _NIGHT.format("count(*)", "time >= ? AND time < ?")
            self._count -= store.db.execute(query, within).fetchone()[0]
        if not self._count:
            raise InputError(
                f"All of {node}'s frames in that range are dark or infrared. --nights takes them."
            )

    def __len__(self) -> int:
        return int(self._count)

    def __iter__(self) -> Iterator[tuple[StoredFrame, Rgb]]:
        store, node_id = self._store, self._store.nodes.id(self._node)
        night = _NIGHT.format("1", "time = ? AND frame = ?")
        with closing(Images(store)) as images:
            for frame in store.frames.between(self._node, since=self._span.since, until=self._span.until):
                if not self._nights and store.db.execute(night, (node_id, frame.time, frame.id)).fetchall():
                    continue
                if (rgb := images.get(frame)) is None:
                    self.failed += 1
                elif self._nights or traits.light(rgb).lit:  # It may not be measured yet.
                    self.given += 1
                    yield frame, rgb


def check_range(store: Store, nodes: Sequence[str], span: Span) -> None:
    """A range in which none of the nodes has a frame is a slip, and an empty file would hide it."""
    query = "SELECT 1 FROM frames WHERE node = ? AND time >= ? AND time < ? AND state != 4"
    found = (store.db.execute(query, (store.nodes.id(node), *span)).fetchone() for node in nodes)
    if span != ALWAYS and not any(found):
        raise InputError(
            _nothing(store, nodes[0]) if len(nodes) == 1 else "No node has frames in that range."
        )


def _nothing(store: Store, node: str) -> str:
    first, last = store.db.execute(
        "SELECT min(time), max(time) FROM frames WHERE node = ? AND state != 4", (store.nodes.id(node),)
    ).fetchone()
    if first is None:
        return f"{node} has sent no frames yet."
    return f"{node} has no frames in that range. Its frames run from {iso(first)} to {iso(last)}."
