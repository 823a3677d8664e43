"""Folders as the paper's samples: the middle square of each image, at 64x64."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flcs_model.training.footage import are_photos, shuffled
from flcs_shared.codec.tiles import TILE
from flcs_shared.errors import InputError
from flcs_shared.images.files import list_images, read_image
from flcs_shared.images.resize import Rgb, resize
from flcs_shared.terminal.console import progress, say

MAX_TRAINING = 19_200  # as in the paper


def split(folder: Path, count: int, tests: Sequence[Path] = ()) -> tuple[Rgb, Rgb]:
    """Training images and `count` test images, a fifth at most: at random, or a time-lapse's last.

    Files that are also in a folder of `tests` are left out.
    """
    reserved = {path.resolve() for test in tests for path in list_images(test)}
    paths = [path for path in list_images(folder) if path.resolve() not in reserved]
    if len(paths) < 5:
        apart = " outside the test folders" if tests else ""
        raise InputError(
            f"{folder} has {len(paths)} images{apart}, too few to train and test on. Give at least 5."
        )
    paths = shuffled(paths) if are_photos(paths) else paths
    held = min(count, len(paths) // 5)
    return _read(folder, _spread(paths[:-held], MAX_TRAINING)), _read(folder, paths[-held:])


def sample(folder: Path, count: int) -> Rgb:
    """Up to `count` images, evenly spread over the folder in name order."""
    return _read(folder, _spread(list_images(folder), count))


def _spread(paths: Sequence[Path], count: int) -> list[Path]:
    return [
        paths[index] for index in np.linspace(0, len(paths) - 1, min(count, len(paths))).round().astype(int)
    ]


def _read(folder: Path, paths: Sequence[Path]) -> Rgb:
    images = []
    for path in progress(paths, f"Reading {folder}"):
        try:
            image = read_image(path)
        except InputError as error:
            say(f"Skipped: {error}")
            continue
        side = min(image.shape[:2])
        top, left = ((whole - side) // 2 for whole in image.shape[:2])
        images.append(resize(image[top : top + side, left : left + side], (TILE, TILE)))
    if not images:
        raise InputError(f"Too few of the images in {folder} could be read.")
    return np.stack(images)
