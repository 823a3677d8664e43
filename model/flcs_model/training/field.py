"""Training the field preset: the sampler first, then the decoder for what it sends, then the backdrop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from flcs_model import AFTER
from flcs_model.evaluate import evaluate
from flcs_model.field.evidence import Evidence
from flcs_model.field.model import FieldModel
from flcs_model.field.neighbours import neighbour_planes
from flcs_model.field.networks import FIRST_PASS, SECOND_PASS, Decoder
from flcs_model.load import load_model
from flcs_model.metrics import psnr
from flcs_model.model import around, to_pixels
from flcs_model.training.backdrop import MIN_FRAMES, BackdropTrainer
from flcs_model.training.decoder import DecoderTrainer
from flcs_model.training.footage import Clip, Footage, draw_clip, sway
from flcs_model.training.loop import Loop, Result
from flcs_model.training.options import Options
from flcs_model.training.phi import learn_phi
from flcs_model.training.sampler import SamplerTrainer, untrained_sampler
from flcs_model.training.simulate import Simulated, simulate
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.codec.layout import BLOCK
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.console import say

_SAMPLER_SHARE = 0.15  # of the time
_BACKDROP_SHARE, _BACKDROP_RATE = 0.2, 0.02
_SECOND_RATE = 0.2  # the large network's learning rate, as a share of the small one's
_STILLS_SHARE = 0.55  # of the clips, when there are photos beside time-lapses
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
    second = options.second_pass
    recipe = FROM_SCRATCH if options.scratch else ON_PHOTOS if footage.photos else FROM_A_MODEL
    scene = _scene(footage) if options.backdrop and not (options.scratch or second) else None
    clips, model = _clips(footage, loop.rng, recipe.variety, second=second), loop.origin
    if model is None:
        phi = learn_phi(clips, min(round(40 * options.minutes), 300))
        model = FieldModel(untrained_sampler(phi), Decoder(FIRST_PASS), options.device)
    model, decoder_rate = _with_second_pass(model), recipe.decoder_rate * (_SECOND_RATE if second else 1)
    if second and not model.second:
        model, decoder_rate = (
            model.replace(second=Decoder(SECOND_PASS)),
            FROM_SCRATCH.decoder_rate * _SECOND_RATE,
        )
    if options.rate is not None:
        model.rows_at(options.rate, (1, 1))
    sampler_end = _SAMPLER_SHARE if loop.progress.train_sampler and not second else 0
    decoder_end = 1 - _BACKDROP_SHARE if scene else 1

    def phases() -> None:
        if loop.done < sampler_end:
            node = SamplerTrainer(model.sampler, clips, loop.rng)

            def current() -> FieldModel:
                return model.replace(sampler=node.sampler, backdrop=None)

            loop.phase("sampler", (0, sampler_end), _falling(node.step, recipe.sampler_rate), current)
        if loop.done < decoder_end:
            share = max(recipe.exact_share, 0.5 if options.rate or footage.photos else 0)
            decoder = DecoderTrainer(
                loop.model, clips, loop.rng, exact_share=share, exact_rate=options.rate, second=second
            )
            step = _falling(decoder.step, decoder_rate)
            loop.phase(
                "second pass" if second else "decoder", (sampler_end, decoder_end), step, decoder.model
            )
        if scene:
            gate = BackdropTrainer(loop.model, scene, loop.rng)
            loop.phase("backdrop", (loop.done, 1), _falling(gate.step, _BACKDROP_RATE), gate.model)

    best = _with_second_pass(loop.load_best() or loop.origin or model)
    if not options.backdrop:
        best = best.replace(backdrop=None)
    judge = Validator(footage.validation, photos=footage.photos, second=second)
    return loop.run(model, best, judge, phases, last=options.rate is not None)


def _clips(footage: Footage, rng: np.random.Generator, variety: float, *, second: bool) -> Iterator[Clip]:
    stills, share = footage.stills, _STILLS_SHARE
    if footage.photos and second:  # which must not learn that neighbours are unrelated
        stills, share = [photo for photos in footage.training for photo in photos], 1
    while True:
        if stills and rng.random() < share:
            yield sway(draw_clip([[stills[rng.integers(len(stills))]]], rng, variety)[0], rng)
        else:
            yield draw_clip(footage.training, rng, variety)


def _with_second_pass(model: FieldModel) -> FieldModel:
    """A model that has no second pass takes the starter's, if it has the Phi that this was trained for."""
    if model.second:
        return model
    starter = load_model(None, str(model.device))
    assert isinstance(starter, FieldModel)
    return model.replace(second=starter.second) if model.phi.matches(starter.phi) else model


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
    """Scores samplers and decoders on the frames that training never sees.

    `psnr` is the first pass's, or with `second` the second's. A model whose second pass is worse than that of
    the first model scored gets the lowest score.
    """

    def __init__(self, clips: Sequence[Clip], *, photos: bool = False, second: bool = False) -> None:
        self._clips = [[_centre(frame) for frame in clip[:_MAX_FRAMES]] for clip in clips[:_MAX_CLIPS]]
        images = [_centre(frame) for clip in clips for frame in clip] if photos else []
        self._photos = images[
            : np.cumsum([image.size / 3 for image in images]).searchsorted(_PHOTO_PIXELS) + 1
        ]
        self._exact: dict[float, float] = {}
        self._sampler_id = ""
        self._coded: list[list[Simulated]] = []
        self._second, self._floor = second, -math.inf
        self._seconds: tuple[Decoder | None, list[tuple[Simulated, Tensor]]] = None, []  # a network's images
        self.bytes = 0.0  # a frame, under the sampler last scored
        self.psnr = 0.0

    def score(self, model: FieldModel) -> float:
        """PSNR, less what the bytes would have bought: higher is better."""
        if model.sampler.id != self._sampler_id:
            self._sampler_id, self._seconds = model.sampler.id, (None, [])
            self._coded = [list(simulate(model.sampler, clip, DEFAULT_QUALITY)) for clip in self._clips]
            sizes = [np.mean([frame.size for frame in coded]) for coded in self._coded]
            self.bytes = float(np.exp(np.mean(np.log(sizes))))
        cost = math.log(self.bytes) / _NATS_PER_DB
        # The last four, since the quantiser has a cycle of four frames.
        firsts = [(f, model.solve(_evidence(model, f), 0)) for coded in self._coded for f in coded[-4:]]
        self.psnr = _mean_psnr(model, firsts)
        if model.second:
            if self._seconds[0] is not model.second:
                self._seconds = model.second, [_second_pass(model, coded) for coded in self._coded]
            second = _mean_psnr(model, self._seconds[1])
            self.psnr = second if self._second else self.psnr
            self._floor = second - cost if self._floor == -math.inf else self._floor
            if second - cost < self._floor:
                return -math.inf
        if self._photos:
            trained = model if self._second else model.replace(second=None)
            self._exact = {rate: evaluate(trained, self._photos, rate, 0).psnr for rate in _RATES}
        return self.psnr - cost + sum(self._exact.values())

    def summary(self) -> str:
        exact = "".join(f", {psnr:.2f} dB at rate {rate:g}" for rate, psnr in self._exact.items())
        return f"{self.bytes:,.0f} B a frame at {self.psnr:.2f} dB{exact}"


def _evidence(model: FieldModel, frame: Simulated) -> Evidence:
    return Evidence.of([frame.piece], frame.grid, model.device)


def _second_pass(model: FieldModel, coded: list[Simulated]) -> tuple[Simulated, Tensor]:
    """A clip's last frame that has all its neighbours, and its image. One a clip is all that time allows."""
    index, views = max(len(coded) - 1 - AFTER, 0), [model.view(frame.piece, frame.grid) for frame in coded]
    neighbours = neighbour_planes(views[index], around(views, index))
    return coded[index], model.solve(_evidence(model, coded[index]), 0, neighbours)


def _mean_psnr(model: FieldModel, images: list[tuple[Simulated, Tensor]]) -> float:
    """With the backdrop, if the model has one."""
    scores = []
    for frame, image in images:
        if model.backdrop and (known := _centre(model.backdrop.image)).shape == frame.pixels.shape:
            image = model.recall(image[0], known, _evidence(model, frame).scale()[0])[None]
        scores.append(psnr(frame.pixels, to_pixels(image)[0]))
    return float(np.mean(scores))


def _centre(frame: Rgb) -> Rgb:
    height, width = (
        min(want, side // BLOCK * BLOCK) for want, side in zip(_SIDES, frame.shape, strict=False)
    )
    top, left = (frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2
    return frame[top : top + height, left : left + width]
