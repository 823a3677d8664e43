"""What can happen to a camera or its crop, done to frames, and a watch that keeps its alerts in a list."""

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
