"""Images and their labels from a folder for each class, a CSV or an .npz."""

import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flcs_model.classify.samples import Selection
from flcs_server.classify.label_csv import read_sheet, tidy
from flcs_shared.errors import InputError
from flcs_shared.images.files import is_image, list_files, list_images, read_frame
from flcs_shared.images.resize import Rgb, resize
from flcs_shared.terminal.console import progress, say

_HELD_BYTES = 500_000_000  # Past this, images are read again when they are needed.
_MAX_NPZ_BYTES = 4_000_000_000
_SHEETS = (".csv", ".tsv", ".txt")
_PARTS = {"train", "training", "test", "testing", "val", "valid", "validation"}


class Examples(NamedTuple):
    names: list[str]
    images: Sequence[Rgb]
    labels: list[str]
    unreadable: int = 0

    def select(self, indices: Iterable[Any]) -> "Examples":
        at = list(indices)
        return Examples([self.names[i] for i in at], Selection(self.images, at), [self.labels[i] for i in at])


def read_examples(source: Path, images: Path | None = None, column: str | None = None) -> Examples:
    """`images` and `column` are for a CSV: where its files are, and the heading of its labels."""
    suffix = source.suffix.lower()
    if source.is_dir():
        return _read_files(_class_folders(source))
    if not source.exists():
        raise InputError(f"There is no {source}. Check the path.")
    if suffix == ".npz":
        return _read_npz(source, labelled=True)
    if suffix in _SHEETS:
        return _read_files(read_sheet(source, images, column))
    advice = "Save the sheet as CSV. " if suffix in (".xlsx", ".xls", ".ods", ".numbers") else ""
    raise InputError(f"{advice}{source} must be a folder with a folder for each class, a .csv or an .npz.")


def read_unlabelled(source: Path) -> Examples:
    """An image, a folder of them, or an .npz. The labels are empty, and names are relative to the folder."""
    if source.suffix.lower() == ".npz":
        return _read_npz(source, labelled=False)
    found = _read_files(dict.fromkeys(list_images(source), ""))
    if not found.names:
        raise InputError(f"Found no image that can be read in {source}.")
    root = source if source.is_dir() else source.parent
    return found._replace(names=[str(Path(name).relative_to(root)) for name in found.names])


def _class_folders(folder: Path) -> dict[Path, str]:
    files = list_files(folder)
    inside = ((path, path.relative_to(folder).parts) for path in files if is_image(path))
    found = {path: _class_name(parts[0]) for path, parts in inside if len(parts) > 1}
    classes = set(found.values())
    if not classes:
        raise InputError(
            f"{folder} has no folders of images. Put each class's images in a folder of its own, such as "
            f"{folder / 'basil'}, or give a CSV of labels."
        )
    if {name.lower() for name in classes} <= _PARTS:
        raise InputError(
            f"The folders in {folder} ({', '.join(sorted(classes))}) are not classes. Give one of them."
        )
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and entry.name[0] not in "._@" and _class_name(entry.name) not in classes:
            say(f"Skipped the class {entry.name!r}: its folder has no images.")
    if strays := [path for path in files if path not in found]:
        say(f"Skipped files that are not images in a class's folder: {len(strays)}, such as {strays[0]}.")
    return found


def _class_name(folder: str) -> str:
    return tidy(folder.encode(errors="backslashreplace").decode())


def _read_files(labelled: dict[Path, str]) -> Examples:
    """The images are at the size at which a node would send them."""
    paths, held, size = [], [], 0
    for path in progress(labelled, "Reading"):
        try:
            image = read_frame(path)
        except InputError as error:
            say(f"Skipped: {error}")
            continue
        paths.append(path)
        if (size := size + image.nbytes) <= _HELD_BYTES:
            held.append(image)
    labels = [labelled[path] for path in paths]
    for lost in sorted(set(labelled.values()) - {"", *labels}):
        say(f"Skipped the class {lost!r}: none of its images can be read.")
    images = Selection(lambda at: held[at] if at < len(held) else read_frame(paths[at]), range(len(paths)))
    return Examples(list(map(str, paths)), images, labels, len(labelled) - len(labels))


def _read_npz(path: Path, *, labelled: bool) -> Examples:
    wanted = ("images", "labels") if labelled else ("images",)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_NPZ_BYTES:
                raise InputError(f"{path} unpacks to over {_MAX_NPZ_BYTES:,} bytes. Give fewer images.")
        with np.load(path, allow_pickle=False) as arrays:
            if not set(wanted) <= set(arrays):
                held = ", ".join(arrays)[:200] or "nothing"
                raise InputError(f"{path} must hold arrays called {' and '.join(wanted)}, and holds {held}.")
            pixels = _pixels(path, np.asarray(arrays["images"]))
            labels = np.asarray(arrays["labels"]) if labelled else np.full(len(pixels), "")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save it with numpy.savez, as arrays of numbers or text."
        ) from None
    if labels.size != len(pixels) or labels.dtype.kind not in "biufSU" or (labels != labels).any():
        raise InputError(f"{path} has {len(pixels)} images, so `labels` must be as many numbers or names.")
    texts = list(map(_label, labels.ravel().tolist()))
    kept = [at for at, text in enumerate(texts) if text or not labelled]
    if blank := len(texts) - len(kept):
        say(f"Skipped {blank} images that have no label in {path}.")
    images = Selection(lambda at: resize(pixels[at].repeat(3 // pixels.shape[3], axis=2)), kept)
    return Examples(list(map(str, kept)), images, [texts[at] for at in kept])


def _label(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def _pixels(path: Path, images: NDArray[Any]) -> NDArray[np.uint8]:
    """[image, height, width, 1 or 3]"""
    stack = images[..., None] if images.ndim == 3 else images
    if stack.ndim != 4 or stack.shape[3] not in (1, 3) or not stack.size:
        raise InputError(f"`images` in {path} must be N x H x W or N x H x W x 3, not {images.shape}.")
    if stack.dtype == np.uint8:
        return stack
    if stack.dtype.kind not in "biuf" or not 0 <= stack.min() <= stack.max() <= 255:
        raise InputError(f"`images` in {path} must be numbers from 0 to 255, or from 0 to 1.")
    scale = np.float32(255 if stack.max() <= 1 else 1)
    return np.stack([np.rint(image * scale).astype(np.uint8) for image in stack])
