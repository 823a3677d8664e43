"""Cameras in the open, simulated: crops that no model has seen, and what the weather does to their frames."""

import cv2
import numpy as np

WIDTH, HEIGHT = 256, 192
FIELDS = "rows", "plants", "canopy", "horizon"
_Y, _X = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


def noise(rng, size):
    """Of unit variance, with blobs about `size` pixels wide."""
    coarse = rng.standard_normal((HEIGHT // size + 2, WIDTH // size + 2), np.float32)
    field = cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    return field / field.std()


def blown(rng, layer, pixels, size=24):
    return cv2.remap(
        layer, *(a + float(pixels) * noise(rng, size) for a in (_X, _Y)), 1, None, cv2.BORDER_REFLECT
    )


class Field:
    """`kind` is one of FIELDS. A horizon is a closed canopy under a third of sky."""

    def __init__(self, kind, seed):
        rng = np.random.default_rng(seed)
        ragged, grain = noise(rng, 5), noise(rng, 3)
        across, down = np.cos(_X / 8), np.cos(_Y / 8)
        cover = {"rows": across + 0.5 * ragged > 0.1, "plants": across + down + 0.4 * ragged > 0.8}
        leaves = np.exp(0.25 * noise(rng, 4) + 0.15 * noise(rng, 12))[..., None] * (75, 115, 55)
        self.crop = np.dstack([leaves, cover.get(kind, ragged > -1.6)]).astype(np.float32)
        self.soil = np.exp(0.12 * grain + 0.1 * noise(rng, 10))[..., None] * (125, 105, 85)
        self.sky = (_Y < HEIGHT / 3)[..., None] * (kind == "horizon")

    def frame(self, rng, wind):
        crop = blown(rng, self.crop, wind)
        rgb = crop[..., :3] * crop[..., 3:] + self.soil * (1 - crop[..., 3:])
        if not self.sky.any():
            return rgb
        clouds = np.clip(noise(rng, 40), 0, 1)[..., None]
        return np.where(self.sky, (140, 175, 225) + clouds * (90, 55, 10), rgb)


def sunlit(rgb, hour):
    """Hard, bluish shadows that turn through the day, from the leaves and from a pole. Low sun is warm."""
    angle, low = np.pi * (hour - 6) / 12, abs(hour - 12) / 6
    leaves = cv2.GaussianBlur(
        np.float32(rgb[..., 1] - rgb[..., 0] > 8) * rgb[..., 1].astype(np.float32), (0, 0), 1
    )
    reach = (3 + 10 * low) * np.array([np.cos(angle), np.sin(angle)])
    shade = np.roll(leaves, reach.astype(int)[::-1], (0, 1)) > leaves + 15
    shade |= abs((_X - WIDTH / 2) * np.sin(angle) - _Y * np.cos(angle)) < 8
    sun = 1.3 * np.array([1 + 0.2 * low**2, 1, 1 - 0.25 * low**2])
    return rgb * np.where(shade[..., None], (0.42, 0.48, 0.58), sun)


def _lamp(gains, reach=1):
    return lambda rgb: rgb * (1 + reach * (np.array(gains) - 1))


_SPOT = np.exp(-((_X / WIDTH) ** 2 + (_Y / HEIGHT - 0.5) ** 2) * 4)[..., None]

WEATHERS = {
    "wind": {"wind": 4},
    "gusts": {"gusts": 7},
    "sun": {"sun": 0.6},
    "cloud shadows": {"sun": 0.8, "patches": True},
    "swaying pole": {"sway": 0.008, "wind": 2},
    "rain": {"rain": 0.5},
    "storm": {"gusts": 4, "sun": 0.5, "sway": 0.004, "rain": 0.2},
    "haze": {"spell": lambda rgb: 0.25 * rgb + 0.75 * rgb.mean(), "wind": 1},
    "sodium lamps": {"spell": _lamp((1.6, 1, 0.35)), "wind": 1},
    "pink lamps": {"spell": _lamp((1.3, 0.8, 1.3)), "wind": 1},
    "one sodium lamp": {"spell": _lamp((2, 1.3, 0.8), _SPOT), "wind": 1},
    "one pink lamp": {"spell": _lamp((1.9, 1, 1.9), _SPOT), "wind": 1},
}


def day(scene, seed, *, wind=0, gusts=0, sun=0, patches=False, sway=0, rain=0, spell=None):
    """Yields (seconds, frame) from 07:00 to 17:00. `scene(rng, wind)` is the crop under cloud.

    Gusts and the `spell` come and go every two hours, and sun and rain by chance.
    """
    rng, sunny, wet = np.random.default_rng(seed), False, None
    for hour in np.arange(7, 17, 0.25):
        during = (hour - 7) // 2 % 2
        rgb = np.float32(scene(rng, wind + gusts * during))
        rgb = spell(rgb) if spell and during else rgb
        if rng.random() < 0.3:
            sunny = rng.random() < sun
            wet = noise(rng, 20) > 0.7 if rng.random() < rain else None
        if sunny:
            lit = np.clip(3 * noise(rng, 90) + 1, 0, 1)[..., None] if patches else 1
            rgb = lit * sunlit(rgb, hour) + (1 - lit) * 0.6 * rgb
        if wet is not None:  # Drops on the lens.
            rgb = np.where(wet[..., None], cv2.GaussianBlur(rgb, (0, 0), 6) * 0.8 + 30, rgb)
        move = np.float32([[1, 0, 0], [0, 1, 0]]) + np.outer(rng.normal(0, sway * WIDTH, 2), [0, 0, 1])
        rgb = cv2.warpAffine(rgb, move, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
        yield hour * 3600, np.uint8(np.clip(rgb * 105 / rgb.mean(), 0, 255))
