"""The frames that an export takes."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from flcs_server.crop import history, traits
from flcs_server.reconstruct.images import Images
from flcs_server.store import Store, StoredFrame
from flcs_server.times import ALWAYS, Span, iso
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb


class Selection:
    """A node's frames with their images, in order of time. Without `nights`, only those that are lit."""

    def __init__(self, store: Store, node: str, span: Span = ALWAYS, *, nights: bool = True) -> None:
        self._store, self._node, self._span, self._nights = store, node, span, nights
        self.given = self.failed = 0
        """So far: the frames given, and those that could not be decoded."""
        self._count = store.frames.count(node, span)
        if not self._count:
            raise InputError(_nothing(store, node))
        if not nights:
            self._count -= history.count_nights(store, store.nodes.id(node), span)
        if not self._count:
            raise InputError(
                f"All of {node}'s frames in that range are dark or infrared. Turn `nights` on to take them.",
                "nights",
            )

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[StoredFrame, Rgb]]:
        store, node_id = self._store, self._store.nodes.id(self._node)
        with closing(Images(store)) as images:
            for frame in store.frames.between(self._node, since=self._span.since, until=self._span.until):
                light = None if self._nights else history.light(store, node_id, frame)
                if light is not None and not light.lit:
                    continue
                if (rgb := images.get(frame)) is None:
                    self.failed += 1
                elif self._nights or traits.light(rgb).lit:  # It may not be measured yet.
                    self.given += 1
                    yield frame, rgb


def check_range(store: Store, nodes: Sequence[str], span: Span) -> None:
    """A range in which none of the nodes has a frame is a slip, and an empty file would hide it."""
    if span != ALWAYS and not any(store.frames.count(node, span, most=1) for node in nodes):
        raise InputError(
            _nothing(store, nodes[0]) if len(nodes) == 1 else "No node has frames in that range."
        )


def _nothing(store: Store, node: str) -> str:
    if not (times := store.frames.first_and_last(node)):
        return f"{node} has sent no frames yet."
    return f"{node} has no frames in that range. Its frames run from {iso(times[0])} to {iso(times[1])}."
