"""What can happen to a camera or its crop, done to frames, and a watch that keeps its alerts in a list."""

import copy

import cv2
import numpy as np

from flcs_server.alerts.watch import Watch
from flcs_server.crop import traits
from support.scenes import texture


def shifted(rgb, across, down=0.0, degrees=0.0):
    """By fractions of the width. What comes into view is a mirror of the edge."""
    height, width = rgb.shape[:2]
    move = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    move[:, 2] += across * width, down * width
    return cv2.warpAffine(rgb, move, (width, height), borderMode=cv2.BORDER_REFLECT)


def misted(rgb):
    small = cv2.resize(rgb, (8, 6), interpolation=cv2.INTER_AREA)
    return cv2.resize(small, rgb.shape[1::-1], interpolation=cv2.INTER_CUBIC) // 2 + 70


def under_lamps(rgb):
    """Red and blue light only, of which a little leaks into the sensor's green."""
    leaks = np.array([[1.2, 0.13, 0.03], [0, 0, 0], [0.04, 0.13, 1.15]], np.float32)
    return np.uint8(255 * np.clip((rgb / np.float32(255)) ** 2.2 @ leaks, 0, 1) ** (1 / 2.2))


def greenest(rgb, share):
    """The rows and columns of the box with most plant in it, `share` of the frame's width and height."""
    height, width = (round(side * share) for side in rgb.shape[:2])
    sums = cv2.integral(traits.canopy_mask(rgb).view(np.uint8))
    boxes = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]
    top, left = np.unravel_index(boxes.argmax(), boxes.shape)
    return slice(top, top + height), slice(left, left + width)


def bared(rgb, box):
    """With soil in the box."""
    rgb, grain = rgb.copy(), texture(rgb.shape[1], rgb.shape[0]).mean(2, keepdims=True) / 128
    rgb[box] = np.clip(grain * (0.8, 0.62, 0.5) * rgb.mean(), 0, 255)[box]
    return rgb


def browned(rgb, box):
    """The plants in the box keep their shape and swap red with green."""
    rgb = rgb.copy()
    plants = traits.canopy_mask(rgb)[box]
    rgb[box][plants] = rgb[box][plants][:, [1, 0, 2]]
    return rgb


def withered(rgb):
    """Whatever is at all green turns a darker brown, and keeps its shape."""
    green = rgb[..., 1:2].astype(np.float32)
    share = np.clip((green - rgb.mean(2, keepdims=True)) / (0.04 * green + 1), 0, 1)
    return np.uint8(share * green * (0.85, 0.6, 0.35) + (1 - share) * rgb)


def bannered(rgb, lines=14):
    """With a line of text on a blue bar at the top, and another on a black bar at the bottom.

    The frame is `lines` bars high.
    """
    rgb, (height, width) = rgb.copy(), rgb.shape[:2]
    bar = height // lines
    for top, colour in ((0, (40, 40, 130)), (height - bar, (0, 0, 0))):
        rgb[top : top + bar] = colour
        cv2.putText(
            rgb, "FIELD CAM 2   21 C   1013 hPa", (2, top + bar - 2), 0, width / 50 / lines, (255, 255, 255)
        )
    return rgb


class Bell:
    def __init__(self, regions=()):
        self.watch, self.regions, self.open, self.raised, self.ended = Watch(), regions, set(), [], []

    def see(self, rgb, time):
        if (light := traits.light(rgb)) is traits.Light.DARK:
            return
        for change in self.watch.see(rgb, light, time, self.regions, set(self.open)):
            if change.started is None and change.kind in self.open:
                self.open.remove(change.kind)
                self.ended.append(change)
            elif change.started is not None and (change.kind not in self.open or change.kind == "fall"):
                self.open.add(change.kind)
                self.raised.append(change)


def staged(rgb):
    """The alert that each mishap should raise, and what it does to a frame of the view `rgb`."""
    box = greenest(rgb, 0.4)
    return {
        "shifted 5%": ("moved", lambda rgb: shifted(rgb, 0.05)),
        "turned 15 degrees": ("moved", lambda rgb: shifted(rgb, 0, 0, 15)),
        "misted": ("covered", misted),
        "a sixth bared": ("fall", lambda rgb: bared(rgb, box)),
        "all browned": ("fall", withered),
    }


def trials(frames, onsets, regions=(), overlay=lambda rgb: rgb, lasting=5):
    """The false alerts in (time, rgb) `frames`, and (mishap, onset, found) for each mishap at each onset.

    A mishap is found if it raises its own alert, and no other, while it lasts.
    """
    bell, results = Bell(regions), []
    for index, (time, rgb) in enumerate(frames):
        for name, (kind, change) in staged(rgb).items() if index in onsets else ():
            trial = copy.deepcopy(bell)
            for later, picture in frames[index:][:lasting]:
                trial.see(overlay(change(picture)), later)
            results.append((name, index, [a.kind for a in trial.raised[len(bell.raised) :]] == [kind]))
        bell.see(overlay(rgb), time)
    return bell.raised, results
