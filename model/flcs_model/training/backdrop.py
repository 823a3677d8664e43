"""Making a site's backdrop, and teaching its gate when a picture from another time can be trusted."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcs_model.field.backdrop import Backdrop, BackdropGate
from flcs_model.field.evidence import Evidence
from flcs_model.field.model import FieldModel
from flcs_model.model import from_pixels
from flcs_model.training.footage import Clip
from flcs_model.training.muon import Muon
from flcs_model.training.simulate import draw_quality, simulate
from flcs_shared.codec.layout import BLOCK
from flcs_shared.images.resize import Rgb

MIN_FRAMES = 40
_AVERAGED = 16  # frames in a backdrop, which evens out noise, shadows and moving leaves
_CLIP = 8
_CROP = 160
_POOL = 400
_BATCH, _STEPS_A_CLIP = 3, 4


def _mean(frames: Clip) -> Rgb:
    mean: Rgb = np.rint(np.mean(frames, axis=0, dtype=np.float32)).astype(np.uint8)
    return mean


class BackdropTrainer:
    """`frames` are one camera's, at least MIN_FRAMES, in order."""

    def __init__(self, model: FieldModel, frames: Clip, rng: np.random.Generator) -> None:
        self._model, self._frames, self._rng = model, frames, rng
        brightness = np.array([frame[::8, ::8].mean() for frame in frames])
        daylight = np.flatnonzero(brightness >= 0.6 * np.percentile(brightness, 75))
        self._image = _mean([frames[index] for index in daylight[-_AVERAGED:]])
        self._gate = BackdropGate().to(model.device)
        self._optimiser = Muon(self._gate, decay=0)
        self._pool: list[Tensor] = []  # [12 + 12 + 12 + 1, ...]: rebuilt, backdrop, error, scale

    def model(self) -> FieldModel:
        backdrop = Backdrop(self._image, copy.deepcopy(self._gate))
        return self._model.replace(backdrop=backdrop)

    def step(self, rate: float) -> None:
        self._pool = self._pool[-_POOL:] + self._collect()
        for _ in range(_STEPS_A_CLIP):
            batch = torch.stack(
                [self._pool[index] for index in self._rng.integers(len(self._pool), size=_BATCH)]
            )
            rebuilt, backdrop, error, scale = batch.split(12, dim=1)
            left = (error - self._gate(rebuilt, backdrop, scale)).square().mean((1, 2, 3))
            before = error.square().mean((1, 2, 3)) + 0.1 * scale.square().mean((1, 2, 3))
            self._optimiser.step((left / before).mean(), rate)

    def _collect(self) -> list[Tensor]:
        """Code a short crop, and pair it with a backdrop made from other frames."""
        rng, frames, model = self._rng, self._frames, self._model
        start = int(rng.integers(len(frames) - _CLIP + 1))
        others = np.arange(len(frames) - _AVERAGED + 1)
        gaps = np.maximum(others - start - _CLIP, start - others - _AVERAGED)
        odds = (gaps >= 0) / (8 + np.abs(gaps))  # mostly near in time, and never the same frames
        other = rng.choice(others, p=odds / odds.sum())
        sides = np.minimum(_CROP, np.array(frames[0].shape[:2]) // BLOCK * BLOCK)
        room = frames[0].shape[:2] - sides
        corner = rng.integers(room // BLOCK + 1) * BLOCK
        knock = rng.normal(0, rng.choice([0, 1.5, 8], p=[0.85, 0.08, 0.07]), 2)  # a moved camera

        def crop(some: Clip, top: int, left: int) -> Clip:
            return [frame[top : top + sides[0], left : left + sides[1]] for frame in some]

        backdrop = _mean(
            crop(frames[other : other + _AVERAGED], *np.rint(corner + knock).clip(0, room).astype(int))
        )
        coded = list(simulate(model.sampler, crop(frames[start : start + _CLIP], *corner), draw_quality(rng)))
        coded = [coded[index] for index in rng.choice(_CLIP, 3, replace=False)]
        evidence = Evidence.of([frame.piece for frame in coded], coded[0].grid, model.device)
        truth, known = (
            from_pixels(np.stack(pictures)).to(model.device)
            for pictures in ([frame.pixels for frame in coded], [backdrop] * len(coded))
        )
        rebuilt = model.solve(evidence, 0)
        squares = functional.pixel_unshuffle(torch.cat([rebuilt, known, truth - rebuilt], 1), 2)
        return list(torch.cat([squares, evidence.scale()], 1))
