"""The data folder: where it is, its free space, and the file in which `listen` says that it cannot store."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_NOTE = "trouble"
_NOTE_BYTES = 1024
IMAGE_CAP = 10 * 10**9  # the default limit of the image cache, in bytes


def data_folder(given: Path | None) -> Path:
    from platformdirs import user_data_path

    return given or user_data_path("flcs") / "server"


def room_for_packets(data: Path) -> int:
    """A little is held back, so that SQLite can still checkpoint and be read."""
    disk = shutil.disk_usage(data)
    return disk.free - min(64 << 20, disk.total // 20)


def room_for_images(data: Path) -> int:
    """Images can be made again and packets cannot, so images stop long before the disk is full."""
    disk = shutil.disk_usage(data)
    return disk.free - min(1 << 30, disk.total // 5)


def write_trouble(data: Path, text: str) -> None:
    """The note has a fixed size and is written in place, which works on a full disk."""
    with suppress(OSError), os.fdopen(os.open(data / _NOTE, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(text.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES))


def read_trouble(data: Path) -> str | None:
    with suppress(OSError):
        return (data / _NOTE).read_text(errors="replace").strip() or None
    return None
