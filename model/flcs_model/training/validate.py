"""Scores samplers and decoders on the frames that training never sees."""

import math
from collections.abc import Sequence

import numpy as np

from flcs_model.evaluate import evaluate
from flcs_model.field.evidence import Evidence
from flcs_model.field.model import FieldModel
from flcs_model.metrics import psnr
from flcs_model.model import to_pixels
from flcs_model.training.footage import Clip
from flcs_model.training.simulate import simulate
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.codec.layout import BLOCK
from flcs_shared.images.resize import Rgb

_SIDES = (480, 640)  # larger frames are cropped about their centre
_MAX_CLIPS, _MAX_FRAMES = 4, 8
_RATES = (0.01, 0.05)  # at which separate photos are also scored, unquantised
_PHOTO_PIXELS = 500_000
_NATS_PER_DB = 0.28  # bytes grow by about a third for each decibel


class Validator:
    def __init__(self, clips: Sequence[Clip], *, photos: bool = False) -> None:
        self._clips = [[_centre(frame) for frame in clip[:_MAX_FRAMES]] for clip in clips[:_MAX_CLIPS]]
        images = [_centre(frame) for clip in clips for frame in clip] if photos else []
        self._photos = images[
            : np.cumsum([image.size / 3 for image in images]).searchsorted(_PHOTO_PIXELS) + 1
        ]
        self._exact: dict[float, float] = {}
        self._sampler_id = ""
        self._frames: list[tuple[Evidence, Rgb]] = []
        self.bytes = 0.0  # a frame, under the sampler last scored
        self.psnr = 0.0

    def score(self, model: FieldModel) -> float:
        """PSNR, less what the bytes would have bought: higher is better."""
        if model.sampler.id != self._sampler_id:
            self._sampler_id, self._frames, sizes = model.sampler.id, [], []
            for clip in self._clips:
                coded = list(simulate(model.sampler, clip, DEFAULT_QUALITY))
                sizes.append(np.mean([frame.size for frame in coded]))
                # The last four, since the quantiser has a cycle of four frames.
                self._frames += [(Evidence.of([f.piece], f.grid, model.device), f.pixels) for f in coded[-4:]]
            self.bytes = float(np.exp(np.mean(np.log(sizes))))
        scores = []
        for evidence, pixels in self._frames:
            rebuilt = model.solve(evidence, 0)
            if model.backdrop and (known := _centre(model.backdrop.image)).shape == pixels.shape:
                rebuilt[0] = model.recall(rebuilt[0], known, evidence.scale()[0])
            scores.append(psnr(pixels, to_pixels(rebuilt)[0]))
        self.psnr = float(np.mean(scores))
        if self._photos:
            self._exact = {rate: evaluate(model, self._photos, rate, 0).psnr for rate in _RATES}
        return self.psnr - math.log(self.bytes) / _NATS_PER_DB + sum(self._exact.values())

    def summary(self) -> str:
        exact = "".join(f", {psnr:.2f} dB at rate {rate:g}" for rate, psnr in self._exact.items())
        return f"{self.bytes:,.0f} B a frame at {self.psnr:.2f} dB{exact}"


def _centre(frame: Rgb) -> Rgb:
    height, width = (
        min(want, side // BLOCK * BLOCK) for want, side in zip(_SIDES, frame.shape, strict=False)
    )
    top, left = (frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2
    return frame[top : top + height, left : left + width]
