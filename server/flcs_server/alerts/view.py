"""How a frame differs from what the camera usually sees, whatever the light.

Canopy cover swings by half as the light changes, so it cannot raise an alert alone. Edges stay where they are
in any light: a view has moved when they all shift, and a plant has gone when both its green and edges have.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from flcs_shared.images.resize import Rgb

Map: TypeAlias = NDArray[Any]  # (HEIGHT, WIDTH) of float32 or bool

WIDTH, HEIGHT = 128, 96

_BLACK = 10  # Added before logarithms, so that noise in shadows is not taken for detail.
_FAINT = 0.015  # Contrast under this is not stretched.
_BROWN = 0.1  # Red's lead over green. No change of light turns a leaf from this far under to this far over.
_ENOUGH_KEPT, _ENOUGH_GROUND = 0.3, 0.1  # Of the view. A seventh of it keeps its shape by chance.
_SKY = 0.05  # Green's lead over blue alone. What is white turns cyan in the light of the sky.
_PLANT = 0.08  # Green's lead over red and blue, in natural logarithms.


@dataclass(frozen=True)
class View:
    """A small picture of one frame, or the running mean of many."""

    colour: Map
    """Logarithms of red, green and blue, (HEIGHT, WIDTH, 3)."""
    edges: Map
    """Fine detail, divided by its local contrast."""
    plant: Map
    """How often each place is plant, 0..1."""
    contrast: float

    @classmethod
    def of(cls, rgb: Rgb) -> "View":
        small = cv2.resize(rgb, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        colour = np.log(small.astype(np.float32) + _BLACK)
        grey = (colour[..., 0] + colour[..., 1] + colour[..., 2]) / 3
        detail = _blur(grey, 0.7) - _blur(grey, 2.5)
        local = _blur(detail**2, 4)
        edges = detail / np.sqrt(local + _FAINT**2)
        return cls(colour, edges, _is_plant(colour), float(np.sqrt(np.median(local))))

    def in_light_of(self, usual: "View") -> "View":
        """With the exposure and white balance of `usual`.

        They are read from what has kept its shape and is not plant, or a harvest would pass for warmer light.
        """
        difference, kept = (self.colour - usual.colour)[::2, ::2], ~_changed(self, usual)[::2, ::2]
        shift = np.median(difference)
        for where, enough in ((kept, _ENOUGH_KEPT), (kept & (usual.plant[::2, ::2] < 0.5), _ENOUGH_GROUND)):
            if where.mean() > enough:
                shift = np.median(difference[where], axis=0)
        colour = self.colour - shift
        return View(colour, self.edges, _is_plant(colour), self.contrast)

    def blend(self, new: "View", weight: float) -> "View":
        pairs = zip(vars(self).values(), vars(new).values(), strict=True)
        return View(*(old + weight * (now - old) for old, now in pairs))


@dataclass(frozen=True)
class Match:
    """Correlations of two views' edges: as they lie, and at the shift that fits best."""

    in_place: float
    best: float
    shift: float
    """In frame widths."""


def match(edges: Map, usual: Map) -> Match:
    spectra = [np.fft.rfft2(part, (2 * HEIGHT, 2 * WIDTH)) for part in (edges, usual)]
    scores = np.fft.irfft2(spectra[0] * spectra[1].conj())
    scores /= np.sqrt(np.square(edges).sum() * np.square(usual).sum()) + 1e-6
    down, across = divmod(int(scores.argmax()), 2 * WIDTH)
    shift = np.hypot(min(down, 2 * HEIGHT - down), min(across, 2 * WIDTH - across)) / WIDTH
    return Match(float(scores[0, 0]), float(scores.max()), float(shift))


def plant_change(view: View, usual: View) -> tuple[Map, Map]:
    """Where plant has gone, and where it has come. `view` is in the light of `usual`."""
    changed = _changed(view, usual)
    faded = _greenness(view.colour) < 0.3 * _greenness(usual.colour)
    browned = (_redness(view.colour) > _BROWN) & (_redness(usual.colour) < -_BROWN)
    gone = (usual.plant > 0.5) & faded & (changed | browned)
    return gone, (usual.plant <= 0.5) & (view.plant > 0.5) & changed


def _changed(view: View, usual: View) -> Map:
    unlike = _blur((view.edges - usual.edges) ** 2, 2.5) / (_blur(view.edges**2 + usual.edges**2, 2.5) + 0.1)
    return np.asarray(unlike > 0.5)


def _greenness(colour: Map) -> Map:
    return np.asarray(colour[..., 1] - (colour[..., 0] + colour[..., 2]) / 2)


def _redness(colour: Map) -> Map:
    return np.asarray(colour[..., 0] - colour[..., 1])


def _is_plant(colour: Map) -> Map:
    leads = colour[..., 1] > np.maximum(colour[..., 0], colour[..., 2] + _SKY)
    return np.asarray(leads & (_greenness(colour) > _PLANT), np.float32)


def _blur(values: Map, sigma: float) -> Map:
    return np.asarray(cv2.GaussianBlur(values, (0, 0), sigma))
