"""The traits of a folder of images, measured by the same code as a node's frames."""

import math
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import tzinfo
from pathlib import Path

import numpy as np

from flcs_server.crop import traits
from flcs_server.crop.days import FRAME_COLUMNS, Day, Traits, frame_rows, summarise
from flcs_server.crop.outlines import check_mask_size
from flcs_server.crop.shapes import Shape
from flcs_server.crop.sites import Site
from flcs_server.exports import SOFTWARE
from flcs_server.exports.table import Row, Table
from flcs_server.times import iso
from flcs_shared.errors import InputError
from flcs_shared.images.files import list_images, read_image
from flcs_shared.images.resize import Size
from flcs_shared.images.times import capture_time
from flcs_shared.terminal.console import progress, say

_MOST_THREADS = 8

_Measured = tuple[float, Size, list[traits.Reading | None]]


class Survey:
    """Measures every image at its own size. One that cannot be read is named, and counted in `skipped`.

    `zone` is that of the times which name none. Default: this machine's.
    """

    def __init__(
        self,
        source: Path,
        shapes: Mapping[str, Shape],
        site: Site,
        drawn_on: Size | None = None,
        zone: tzinfo | None = None,
    ) -> None:
        paths = list_images(source)
        self._names = [str(path.relative_to(source if source.is_dir() else source.parent)) for path in paths]
        self._site, self._regions = site, ["", *shapes]
        self._readings = np.full((len(self._regions), len(paths), 9), np.nan)
        self.images, self.skipped = len(paths), 0
        masks = {name: size for name, shape in shapes.items() if (size := shape.mask_size)}
        jobs = _in_threads(paths, [Shape(), *shapes.values()], zone)
        for index in progress(range(len(paths)), "Measuring"):
            try:
                time, size, readings = next(jobs).result()
            except InputError as error:
                say(f"Skipped: {error}")
                self.skipped += 1
                continue
            for name, mask in masks.items():
                try:
                    check_mask_size(f"The mask {name!r}", mask, size, drawn_on)
                except InputError as error:
                    raise InputError(f"{paths[index]}: {error}", *error.parameters) from None
            for region, reading in enumerate(readings):
                if reading:
                    self._readings[region, index] = time, index, *reading
        if self.skipped == self.images:
            raise InputError(f"None of the images in {source} can be read.")

    def by_image(self) -> Table:
        return Table(("file", "region", "time", *FRAME_COLUMNS, "software"), self._image_rows())

    def by_day(self) -> Table:
        if np.isnan(self._readings[0, :, 0]).all():
            raise InputError(
                "No image has a time in its name or its EXIF, so there are no days to summarise."
            )
        rows = (
            (name, *day, SOFTWARE) for name, found in self._traits() for day in summarise(found, self._site)
        )
        return Table(("region", *Day._fields, "software"), rows)

    def _image_rows(self) -> Iterator[Row]:
        for region, found in self._traits():
            rows = frame_rows(found, summarise(found, self._site), self._site)
            for index, time, row in zip(found.frame, found.time, rows, strict=True):
                yield self._names[index], region, None if math.isnan(time) else iso(time), *row, SOFTWARE

    def _traits(self) -> Iterator[tuple[str, Traits]]:
        for region, readings in zip(self._regions, self._readings, strict=True):
            yield region, Traits.of(readings[~np.isnan(readings[:, 1])], self._site)


def _in_threads(
    paths: Sequence[Path], shapes: Sequence[Shape], zone: tzinfo | None
) -> Iterator[Future[_Measured]]:
    """Decoding frees the interpreter. Few are started ahead, so that Ctrl-C does not wait for many."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[_Measured]] = deque()
        for path in paths:
            started.append(pool.submit(_measure, path, shapes, zone))
            if len(started) > threads:
                yield started.popleft()
        yield from started


def _measure(path: Path, shapes: Sequence[Shape], zone: tzinfo | None) -> _Measured:
    rgb, taken = read_image(path), capture_time(path, zone)
    return taken.timestamp() if taken else math.nan, (rgb.shape[1], rgb.shape[0]), traits.measure(rgb, shapes)
