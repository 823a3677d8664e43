"""The frames that an export takes, and those that it has to leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from flcs_server.crop import history, traits
from flcs_server.reconstruct.images import frame_images
from flcs_server.store import State, Store, StoredFrame, streams
from flcs_server.times import ALWAYS, Span, iso
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb

_REASONS = {
    "missing": "missing from the store",
    "undecodable": "could not be decoded",
    "need_model": "waiting for a model",
    "pending": "not reconstructed yet",
    "nights": "dark or infrared",
}


@dataclass
class LeftOut:
    """How many of a node's frames an export lacks, for each reason. It is false if there are none."""

    node: str
    missing: int = 0
    undecodable: int = 0
    need_model: int = 0
    pending: int = 0
    nights: int = 0

    @classmethod
    def of_traits(cls, store: Store, node: str, span: Span) -> "LeftOut":
        """Only a frame that has been reconstructed has traits."""
        node_id = store.nodes.id(node)
        states = store.frames.states(node_id, span)
        undecodable, need_model = states.pop(State.UNDECODABLE, 0), states.pop(State.NEEDS_MODEL, 0)
        pending = states.total() - states[State.RECONSTRUCTED] - states[State.NOT_A_FRAME]
        return cls(node, streams.missing_within(store, node_id, span), undecodable, need_model, pending)

    @classmethod
    def of_pictures(cls, store: Store, node: str, span: Span, *, nights: bool = True) -> "LeftOut":
        """As far as is known beforehand. Pending frames are reconstructed on demand."""
        unlit = 0 if nights else history.count_nights(store, store.nodes.id(node), span)
        return replace(cls.of_traits(store, node, span), pending=0, nights=unlit)

    @property
    def failed(self) -> int:
        """The frames that are stored and were asked for, but that waiting will not bring."""
        return self.undecodable + self.need_model

    @property
    def lacking(self) -> int:
        """All but the nights, which are left out by choice."""
        return self.missing + self.failed + self.pending

    def __bool__(self) -> bool:
        return bool(self.lacking or self.nights)

    def __str__(self) -> str:
        counts = [f"{count} {words}" for name, words in _REASONS.items() if (count := getattr(self, name))]
        return f"Frames of {self.node} that are left out: {', '.join(counts) or 'none'}."


class Selection:
    """A node's frames with their images, in order of time. Without `nights`, only those that are lit."""

    def __init__(self, store: Store, node: str, span: Span = ALWAYS, *, nights: bool = True) -> None:
        self._store, self._node, self._span, self._nights = store, node, span, nights
        self.given = 0
        self.left_out = LeftOut(node, streams.missing_within(store, store.nodes.id(node), span))
        """Like `given`, it is complete only once every frame has been read."""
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
        for frame, rgb in frame_images(self._store, self._candidates()):
            if rgb is None:
                self.fail(frame)
            elif self._nights or traits.light(rgb).lit:  # It may not be measured yet.
                self.given += 1
                yield frame, rgb
            else:
                self.left_out.nights += 1

    def _candidates(self) -> Iterator[StoredFrame]:
        store, node_id = self._store, self._store.nodes.id(self._node)
        for frame in store.frames.between(self._node, since=self._span.since, until=self._span.until):
            light = None if self._nights else history.light(store, node_id, frame)
            if light is None or light.lit:
                yield frame
            else:
                self.left_out.nights += 1

    def fail(self, frame: StoredFrame) -> None:
        """Count a frame that gave no image."""
        if frame.state == State.NEEDS_MODEL:
            self.left_out.need_model += 1
        else:
            self.left_out.undecodable += 1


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
