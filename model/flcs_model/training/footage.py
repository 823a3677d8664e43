"""A user's frames in memory, split by time, and the short varied clips that training draws from them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np

from flcs_shared.body import MIN_SIDE
from flcs_shared.console import say
from flcs_shared.errors import InputError
from flcs_shared.images import Size, list_images, read_frames
from flcs_shared.layout import BLOCK, Pixels

Clip = list[Pixels]

MAX_FRAMES = 600  # of a longer time-lapse, runs of RUN frames are spread over its length
MAX_BYTES = 2_000_000_000
RUN = 24
_LEAST_FRAMES = 10
HELD_BACK = 8  # at most this many of each folder's last frames are kept for validation
CROP = (240, 320)


@dataclass(frozen=True)
class Footage:
    """Frames in order. A clip ends with its folder, or where the frame size changes."""

    training: list[Clip]
    validation: list[Clip]


def load_footage(folders: Sequence[Path], size: Size | None, *, seconds: float = math.inf) -> Footage:
    """Read for about `seconds` at most, and stay within MAX_BYTES."""
    footage = Footage([], [])
    for folder in folders:
        frames = _read(folder, size, time.monotonic() + seconds / len(folders), MAX_BYTES // len(folders))
        if len(frames) < 2:
            raise InputError(f"{folder} has fewer than two usable images; training needs a time-lapse.")
        held = min(HELD_BACK, -(-len(frames) // 5))
        for part, clips in ((frames[:-held], footage.training), (frames[-held:], footage.validation)):
            clips += [list(clip) for _, clip in groupby(part, key=lambda frame: frame.shape)]
    return footage


def _read(folder: Path, size: Size | None, deadline: float, room: int) -> Clip:
    """Runs of consecutive frames spread over the folder, the latest first if not all can be read."""
    paths = list_images(folder)
    if len(paths) > MAX_FRAMES:
        starts = np.linspace(0, len(paths) - RUN, MAX_FRAMES // RUN).astype(int)
        paths = [path for start in starts for path in paths[start : start + RUN]]
    frames, small = [], 0
    for frame in read_frames(paths[::-1], size, f"Reading {folder}"):
        if min(frame.shape[:2]) < MIN_SIDE:
            small += 1
            continue
        frames.append(frame)
        room -= frame.nbytes
        if _LEAST_FRAMES <= len(frames) < len(paths) and (room < frame.nbytes or time.monotonic() > deadline):
            say(f"Time or memory allows only the latest {len(frames)} images of {folder}.")
            break
    if small:
        say(f"Skipped {small} frames of {folder} that are under {MIN_SIDE} pixels a side at this --size.")
    return frames[::-1]


def draw_clip(clips: Sequence[Clip], rng: np.random.Generator, variety: float) -> Clip:
    """A crop of some consecutive frames. With chance `variety` it is made to look like another camera's."""
    lengths = np.array([len(clip) for clip in clips])
    clip = clips[rng.choice(len(clips), p=lengths / lengths.sum())]
    length = int(rng.integers(6, 20))
    start = int(np.clip(rng.integers(-length // 2, len(clip)), 0, max(len(clip) - length, 0)))
    frames = clip[start : start + length]
    varied = rng.random() < variety
    zoom = float(np.exp(rng.uniform(-0.5, 0.35))) if varied and rng.random() < 0.6 else 1.0
    shape = frames[0].shape[:2]
    zoom = max(zoom, MIN_SIDE / min(shape))
    crop = [
        min(want, int(side * zoom + 1e-6) // BLOCK * BLOCK) for want, side in zip(CROP, shape, strict=True)
    ]
    taken = [min(round(side / zoom), whole) for side, whole in zip(crop, shape, strict=True)]
    # Corners are drawn past the borders and pulled in, or the borders would seldom be seen.
    top, left = (
        int(np.clip(rng.integers(-part // 3, whole - part * 2 // 3), 0, whole - part))
        for part, whole in zip(taken, shape, strict=True)
    )
    if not varied:  # keep the blocks where the camera's own frames have them
        top, left = top // BLOCK * BLOCK, left // BLOCK * BLOCK
    frames = [frame[top : top + taken[0], left : left + taken[1]] for frame in frames]
    if taken != crop:
        method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
        frames = [
            np.asarray(cv2.resize(frame, (crop[1], crop[0]), interpolation=method), np.uint8)
            for frame in frames
        ]
    return _vary(frames, rng) if varied else frames


def _vary(frames: Clip, rng: np.random.Generator) -> Clip:
    colour = np.diag(np.exp(rng.normal(0, 0.1, 3) + rng.normal(-0.05, 0.2)))
    grey = 1 if rng.random() < 0.03 else rng.normal(0, 0.2)
    colour = colour @ (np.eye(3) * (1 - grey) + grey / 3)
    if rng.random() < 0.25:
        colour = colour[rng.permutation(3)]
    down, across, order = rng.choice([-1, 1], 3)
    frames = [
        np.asarray(cv2.transform(frame, colour), np.uint8)[::down, ::across] for frame in frames[::order]
    ]
    turn = rng.random() < 0.5
    return [np.ascontiguousarray(frame.swapaxes(0, 1) if turn else frame) for frame in frames]
