"""The synthetic time-lapse, in a folder as awkward as those that cameras and people really leave."""

import io
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from flcs_server.demo import tray

SIZE = (96, 72)
NAME = os.fsdecode("Serre été ".encode() + b"\xe9")
HALF_WRITTEN = "2025/5/10/img99.jpg"


class Picture(NamedTuple):
    path: Path
    rgb: np.ndarray  # what must be read from it
    time: datetime


def _pillow(rgb, kind, mode="RGB", *, orientation=1, taken=None, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    if taken:
        exif[0x8769] = {0x9003: f"{taken:%Y:%m:%d %H:%M:%S}", 0x9011: "+00:00"}
    image = Image.fromarray(rgb).quantize() if mode == "P" else Image.fromarray(rgb).convert(mode)
    image.save(file, kind, exif=exif, quality=100, subsampling=0) if kind == "JPEG" else image.save(
        file, kind, exif=exif, **options
    )
    return file.getvalue()


def _deep(levels, suffix):
    """The low byte differs from the high one, so that mixing them up shows."""
    return cv2.imencode(suffix, levels.astype(np.uint16) * 256 + 77)[1].tobytes()


def _grey(rgb):
    return rgb[..., 1:2].repeat(3, 2)


def _large(rgb):
    return rgb.repeat(2, 0).repeat(2, 1)


def _faded(rgb):
    return np.concatenate([0 * rgb[:8], rgb[8:]])


def _with_alpha(rgb):
    return np.dstack([rgb, _faded(np.full_like(rgb[..., 0], 255))])


_same = np.asarray
# name, what it shows, its bytes. Those with no time in their path have one in EXIF.
_FILES = [
    ("img2.JPG", _same, lambda rgb, at: _pillow(rgb, "JPEG", taken=at)),
    ("img3.JPEG", _same, lambda rgb, at: _pillow(np.rot90(rgb), "JPEG", orientation=6, taken=at)),
    ("IMG4.jpg", _same, lambda rgb, at: _pillow(rgb, "JPEG", "CMYK", taken=at)),
    ("img10.PNG", _same, lambda rgb, at: _pillow(rgb, "PNG", "P", taken=at)),
    ("img11 {}.TIF", _same, lambda rgb, _: _pillow(np.rot90(rgb, -1), "TIFF", orientation=8)),
    ("img12 {}.png", _same, lambda rgb, _: _deep(rgb[..., ::-1], ".png")),
    ("img2.jpg", _grey, lambda rgb, at: _pillow(_grey(rgb), "JPEG", "L", taken=at)),
    ("img3 {}.png", _grey, lambda rgb, _: _deep(rgb[..., 1], ".png")),
    ("img4 {}.tiff", _same, lambda rgb, _: _deep(rgb[..., ::-1], ".tiff")),
    ("img5 café.png", _faded, lambda rgb, at: _pillow(_with_alpha(rgb), "PNG", "RGBA", taken=at)),
    ("img6 large.png", _large, lambda rgb, at: _pillow(_large(rgb), "PNG", taken=at)),
    (
        os.fsdecode(b"img10 caf\xe9.webp"),
        _same,
        lambda rgb, at: _pillow(rgb, "WEBP", taken=at, lossless=True),
    ),
]


def write_folder(folder):
    """Returns the whole pictures, in order."""
    pictures = []
    for index, (name, shown, saved) in enumerate(_FILES):
        rgb = tray.Tray(SIZE).frame(12 * index)
        day, hour = divmod(index, 6)
        taken = datetime(2025, 5, 9, 10, tzinfo=UTC) + timedelta(days=day, hours=hour)
        path = folder / f"2025/5/{taken.day}" / name.format(f"{taken:%Y%m%dT%H%M%SZ}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(saved(rgb, taken))
        for clutter in (".DS_Store", "Thumbs.db", f"._{path.name}"):
            path.with_name(clutter).write_bytes(b"\0\5\x16\7" * 64)
        pictures.append(Picture(path, shown(rgb), taken))
    whole = _pillow(rgb, "JPEG")
    (folder / HALF_WRITTEN).write_bytes(whole[: len(whole) // 2])
    return pictures
