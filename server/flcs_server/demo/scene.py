"""What the demo's node sees, and when."""

import time
from pathlib import Path
from typing import NamedTuple

from flcs_server.bench.clip import read_clip
from flcs_server.crop import outlines, regions, sites
from flcs_server.demo import tray
from flcs_server.store import Store
from flcs_shared.images.resize import Rgb, Size
from flcs_shared.images.times import capture_time

_INTERVAL_S = 6 * 3600
_TRAY_CM = 32


class Scene(NamedTuple):
    name: str
    frames: list[Rgb]
    times: list[float]


def drawn(count: int, size: Size | None) -> Scene:
    """Dated over the last days, so that the charts have days to sum up."""
    now = time.time()
    times = [now - back * _INTERVAL_S for back in reversed(range(count))]
    return Scene("synthetic seedling tray", list(tray.frames(count, size or (640, 480))), times)


def from_folder(folder: Path, count: int, size: Size | None) -> Scene:
    clip = read_clip(folder, size, count)
    times = [taken.timestamp() if (taken := capture_time(path)) else path.stat().st_mtime for path in clip]
    return Scene("your time-lapse", list(clip.values()), times)


def outline_tray(store: Store, node: str) -> None:
    """Give the drawn tray its scale and a region for each cell, as a grower would."""
    sites.put(store, node, sites.Site(width_cm=_TRAY_CM))
    regions.save(store, node, outlines.grid("Cell", 3, 4))
