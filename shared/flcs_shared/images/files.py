"""Finds image files, reads them as upright 8-bit RGB, and writes PNG files."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from flcs_shared.errors import InputError
from flcs_shared.images.resize import MAX_SOURCE_PIXELS, Rgb, Size, resize
from flcs_shared.storage.files import replacing
from flcs_shared.terminal.console import progress, say

# HEIC is listed although Pillow cannot read it, so that a phone's photos get a message and are not skipped.
SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif ppm pgm pnm tif tiff webp avif heic heif".split()  # noqa: SIM905
)
_COPY_ROWS = 64
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")


def natural_key(path: Path) -> tuple[list[list[int | str]], str]:
    """Sort key that puts `img2` before `img10` in every part of a path, whatever the letter case."""
    parts = [re.split(r"([0-9]+)", part.casefold()) for part in path.parts]
    return [[int(run) if i % 2 else run for i, run in enumerate(runs)] for runs in parts], str(path)


def list_files(folder: Path, suffixes: frozenset[str] | None = None) -> list[Path]:
    """Files under `folder` in natural order, less hidden ones and any without one of the `suffixes`."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list the folder {error.filename}: {error.strerror}. Check the path.")

    found: list[Path] = []
    seen: set[Path] = set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        if (real := here.resolve()) in seen:  # a link back to a folder already listed
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "@eaDir")))
        visible = (here / name for name in names if not name.startswith("."))
        found += [path for path in visible if suffixes is None or path.suffix.lower() in suffixes]
    return sorted(found, key=natural_key)


def list_images(source: Path) -> list[Path]:
    """The images under a folder, in natural name order. One image file gives a list of itself."""
    if source.is_file():
        return [source]
    paths = list_files(source, SUFFIXES)
    if not paths:
        raise InputError(f"There are no images in {source}. Give a folder of JPEG, PNG, TIFF or WebP files.")
    return paths


def read_image(path: Path) -> Rgb:
    """The image at its own size."""
    image = _load(path)
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, _COPY_ROWS):  # all at once, Pillow would make two more copies
        bottom = min(top + _COPY_ROWS, image.height)
        rgb[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return rgb


def read_frame(path: Path, size: Size | None = None) -> Rgb:
    """The image scaled to `size`, or to the default size."""
    return resize(read_image(path), size)


def read_frames(paths: Sequence[Path], size: Size | None, label: str) -> Iterator[Rgb]:
    """Each readable image, with progress under `label` and a message for each of the others."""
    for path in progress(paths, label):
        try:
            yield read_frame(path, size)
        except InputError as error:
            say(f"Skipped: {error}")


def write_png(path: Path, rgb: Rgb) -> None:
    """Write through a hidden file, so that an interruption leaves no half-written image."""
    with replacing(path) as partial:
        Image.fromarray(rgb).save(partial, "PNG", compress_level=1)


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image, turning all that Pillow raises for a bad file, then or while decoding, into a cause."""
    too_large = f"{path} has over {MAX_SOURCE_PIXELS // 10**6} million pixels. Scale it down first."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_SOURCE_PIXELS:
                raise InputError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except (UnidentifiedImageError, KeyError):  # KeyError: no format matched, and this Pillow lacks AVIF
        cause = "is empty" if path.stat().st_size == 0 else "is damaged, or in a format that cannot be read"
        raise InputError(f"{path} {cause}. Save it again as JPEG or PNG, or remove it.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        raise InputError(
            f"{path} is half-written or damaged ({error}). Copy it again or remove it."
        ) from None


def _load(path: Path) -> Image.Image:
    with open_image(path) as image:
        if image.format in ("JPEG", "MPO") and image.fp and _ends_in_zeros(image.fp.read()):
            raise EOFError("zeros stand in place of its end")
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return _to_rgb(ImageOps.exif_transpose(image) or image, path)
        return _to_rgb(image, path)


def _ends_in_zeros(scan: bytes) -> bool:
    """A power cut or a broken copy leaves a JPEG so, and libjpeg would decode the zeros as a picture."""
    return scan.endswith(bytes(64)) and b"\xff\xd9" not in scan


def _to_rgb(image: Image.Image, path: Path) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # 16-bit grey, which Pillow's own conversion would clip at 255
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise InputError(f"{path} has 32-bit samples, whose white level is unknown. Save it as 16-bit.")
        return Image.fromarray((levels >> 8).astype(np.uint8)).convert("RGB")
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # On black, what is transparent adds nothing to a channel's mean and so leaves GCC alone.
        black = Image.new("RGBA", image.size, "black")
        return Image.alpha_composite(black, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")
