"""Images that are fetched only when they are looked at, so that a large set need not fit in memory."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, SupportsIndex

from flcs_shared.images import Rgb


class Source(Protocol):
    def __getitem__(self, index: int, /) -> Rgb: ...


class Selection(Sequence[Rgb]):
    """The images of `source` at `indices`."""

    def __init__(self, source: Source, indices: Iterable[SupportsIndex]) -> None:
        self._source, self._indices = source, [int(index) for index in indices]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Selection(self._source, self._indices[at])
        return self._source[self._indices[at]]
