"""Training the field preset: the sampler first, then the decoder for what it sends, then the backdrop."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flcs_model.evaluate import evaluate
from flcs_model.field.evidence import Evidence
from flcs_model.field.model import FieldModel
from flcs_model.field.networks import FIRST_PASS, Decoder
from flcs_model.metrics import psnr
from flcs_model.model import to_pixels
from flcs_model.training.backdrop import MIN_FRAMES, BackdropTrainer
from flcs_model.training.decoder import DecoderTrainer
from flcs_model.training.footage import Clip, Footage, draw_clip
from flcs_model.training.loop import Loop, Result
from flcs_model.training.options import Options
from flcs_model.training.phi import learn_phi
from flcs_model.training.sampler import SamplerTrainer, untrained_sampler
from flcs_model.training.simulate import simulate
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.codec.layout import BLOCK
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.console import say

_SAMPLER_SHARE = 0.15  # of the time
_BACKDROP_SHARE, _BACKDROP_RATE = 0.2, 0.02
_SIDES = (480, 640)  # larger frames are cropped about their centre
_MAX_CLIPS, _MAX_FRAMES = 4, 8
_RATES = (0.01, 0.05)  # at which separate photos are also scored, unquantised
_PHOTO_PIXELS = 500_000
_NATS_PER_DB = 0.28  # bytes grow by about a third for each decibel


@dataclass(frozen=True)
class Recipe:
    variety: float  # the share of clips that are made to look like another camera's
    sampler_rate: float
    decoder_rate: float
    exact_share: float = 0.03  # of clips that the decoder is shown unquantised


FROM_SCRATCH = Recipe(variety=0.8, sampler_rate=0.004, decoder_rate=0.008)
FROM_A_MODEL = Recipe(variety=0.2, sampler_rate=0.0015, decoder_rate=0.0025)
# Separate photos are a kind of scene, not one camera's, and are what `evaluate` is for.
ON_PHOTOS = Recipe(variety=0.8, sampler_rate=0.0015, decoder_rate=0.0015, exact_share=0.75)


def train_field(loop: Loop[FieldModel], footage: Footage, options: Options) -> Result:
    recipe = FROM_SCRATCH if options.scratch else ON_PHOTOS if footage.photos else FROM_A_MODEL
    clips = (draw_clip(footage.training, loop.rng, recipe.variety) for _ in itertools.count())
    scene = _scene(footage) if options.backdrop and not options.scratch else None
    model = loop.origin
    if model is None:
        phi = learn_phi(clips, min(round(40 * options.minutes), 300))
        model = FieldModel(untrained_sampler(phi), Decoder(FIRST_PASS), options.device)
    if options.rate is not None:
        model.rows_at(options.rate, (1, 1))
    sampler_end = _SAMPLER_SHARE if loop.progress.train_sampler else 0
    decoder_end = 1 - _BACKDROP_SHARE if scene else 1

    def phases() -> None:
        if loop.done < sampler_end:
            node = SamplerTrainer(model.sampler, clips, loop.rng)

            def current() -> FieldModel:
                return model.replace(sampler=node.sampler, backdrop=None)

            loop.phase("sampler", (0, sampler_end), _falling(node.step, recipe.sampler_rate), current)
        if loop.done < decoder_end:
            share = max(recipe.exact_share, 0.5 if options.rate or footage.photos else 0)
            decoder = DecoderTrainer(loop.model, clips, loop.rng, exact_share=share, exact_rate=options.rate)
            step = _falling(decoder.step, recipe.decoder_rate)
            loop.phase("decoder", (sampler_end, decoder_end), step, decoder.model)
        if scene:
            gate = BackdropTrainer(loop.model, scene, loop.rng)
            loop.phase("backdrop", (loop.done, 1), _falling(gate.step, _BACKDROP_RATE), gate.model)

    best = loop.load_best() or model
    if not options.backdrop:
        best = best.replace(backdrop=None)
    judge = Validator(footage.validation, photos=footage.photos)
    return loop.run(model, best, judge, phases, last=options.rate is not None)


def _scene(footage: Footage) -> Clip | None:
    """The frames for a backdrop, which is one camera's scene."""
    if footage.photos or len(footage.training) > 1:
        return None
    (frames,) = footage.training
    if len(frames) < MIN_FRAMES:
        say(f"No backdrop: it needs {MIN_FRAMES} frames to train on, not {len(frames)}.")
        return None
    return frames


def _falling(step: Callable[[float], None], rate: float) -> Callable[[float], None]:
    """A step whose learning rate falls to zero at the end of its phase."""
    return lambda left: step(rate * min(1.25 * left + 0.01, 1))


class Validator:
    """Scores samplers and decoders on the frames that training never sees."""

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
