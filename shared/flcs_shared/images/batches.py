"""Groups frames into batches by their pixels, which bound the memory that a network needs."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T], pixels_of: Callable[[T], int], full: int) -> Iterator[list[T]]:
    """Yield each batch as soon as it holds `full` pixels."""
    batch, pixels = [], 0
    for item in items:
        batch.append(item)
        if (pixels := pixels + pixels_of(item)) >= full:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch
