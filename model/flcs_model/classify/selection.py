"""Images that are fetched only when they are looked at, so that a large set need not fit in memory."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, SupportsIndex

import numpy as np

from flcs_shared.errors import InputError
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
        image: Any = self._source[self._indices[at]]
        if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)):
            raise InputError(f"Image {self._indices[at]} must be a uint8 array of height x width x 3.")
        return image
