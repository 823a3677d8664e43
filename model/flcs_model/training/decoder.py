"""Training the Solver and the Rebuilder on frames that the node's coder has really coded."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcs_model.field.evidence import CHANNELS, Evidence
from flcs_model.field.model import FieldModel
from flcs_model.field.neighbours import View, neighbour_planes
from flcs_model.field.quick import measure_ranges
from flcs_model.model import around, from_pixels
from flcs_model.training.footage import Clip
from flcs_model.training.muon import Muon
from flcs_model.training.simulate import draw_quality, simulate
from flcs_shared.codec.layout import BLOCK

_POOL_PLANES = 57_000  # of coded crops, which take up to 2.2 GB of main memory
_WARM = 60  # coded before the first step
_CROP = 48  # half-resolution samples, a whole number of blocks
_BATCH = {"cpu": 14, "cuda": 64}
_MEASURED = 32  # crops on which the first pass's ranges are measured
_ALONE = 0.125
_REUSE = 4  # how often a coded pixel is drawn, on average


class DecoderTrainer:
    """`exact_share` of the clips are shown unquantised, with `exact_rate` or a random share of the rows.

    It trains the first pass's networks, or with `second` the second's.
    """

    def __init__(
        self,
        model: FieldModel,
        clips: Iterator[Clip],
        rng: np.random.Generator,
        *,
        exact_share: float = 0.03,
        exact_rate: float | None = None,
        second: bool = False,
    ) -> None:
        self._model, self._clips, self._rng, self._second = model, clips, rng, second
        self._exact_share, self._exact_rate = exact_share, exact_rate
        start = model.second if second else model.decoder
        assert start
        self._decoder = copy.deepcopy(start).requires_grad_(True)
        self._optimiser = Muon(self._decoder, decay=0.1, plain=self._decoder.rebuilder.last.weight)
        self._pool: list[Tensor] = []  # [inputs + 12 + 1, height, width]: input, wanted correction, weight
        self._credit = 0.0
        self.steps = 0

    def model(self) -> FieldModel:
        decoder = copy.deepcopy(self._decoder)
        if self._second:
            return self._model.replace(second=decoder)
        if self._pool:
            decoder.ranges = measure_ranges(decoder, self._draw(_MEASURED)[0])
        return self._model.replace(decoder=decoder, backdrop=None)

    def step(self, rate: float) -> None:
        while self._credit <= 0 or len(self._pool) < min(_WARM, 8 + self.steps):
            self._collect()
        planes, wanted, weight = self._draw(_BATCH[self._model.device.type])
        self.steps += 1
        loss = ((self._decoder(planes) - wanted) * weight).square().mean()
        self._optimiser.step(loss, rate * min(self.steps / 30, 1))
        self._credit -= weight.numel()

    def _draw(self, count: int) -> Sequence[Tensor]:
        """A batch of crops: the input, the wanted correction and the weight."""
        frames = [self._pool[index] for index in self._rng.integers(len(self._pool), size=count)]
        side = min(_CROP, *(min(frame.shape[1:]) for frame in frames))
        crops = []
        for frame in frames:
            top, left = (self._corner(whole, side) for whole in frame.shape[1:])
            crops.append(frame[:, top : top + side, left : left + side])
        batch = torch.stack(crops).to(self._model.device).float()
        return batch.tensor_split([self._decoder.config.inputs, -1], dim=1)

    def _corner(self, whole: int, side: int) -> int:
        unit = BLOCK // 2
        return unit * int(
            np.clip(self._rng.integers(-1, (whole - side) // unit + 2), 0, (whole - side) // unit)
        )

    @torch.no_grad()
    def _collect(self) -> None:
        clip, model = next(self._clips), self._model
        if self._rng.random() < self._exact_share:
            images = from_pixels(np.stack(clip)).to(model.device)
            grid = (images.shape[2] // BLOCK, images.shape[3] // BLOCK)
            rates = np.exp(self._rng.uniform(np.log(0.007), np.log(0.3), len(clip)))
            known = torch.stack([model.rows_at(self._exact_rate or rate, grid) for rate in rates])
            self._add(Evidence.exact(model.phi(images), known), images)
            return
        frames = list(simulate(model.sampler, clip, draw_quality(self._rng)))
        views = [model.view(frame.piece, frame.grid) for frame in frames if self._second]
        for index, frame in enumerate(frames):
            evidence = Evidence.of([frame.piece], frame.grid, model.device)
            self._add(
                evidence, from_pixels(frame.pixels[None]), self._neighbours(views, index) if views else None
            )

    def _neighbours(self, views: list[View], index: int) -> Tensor:
        """The ends of a clip lack some neighbours, and now and then a frame is shown with none."""
        return neighbour_planes(views[index], around(views if self._rng.random() > _ALONE else [], index))

    def _add(self, evidence: Evidence, image: Tensor, neighbours: Tensor | None = None) -> None:
        planes, picture, scale = evidence.planes(self._model.phi)
        planes = functional.pad(planes, (0, 0, 0, 0, 0, self._decoder.config.inputs - CHANNELS))
        if neighbours is not None:
            planes[:, CHANNELS:] = neighbours
        error = functional.pixel_unshuffle(image.to(picture.device), 2) - self._model.phi.squares(picture)
        # A frame counts by its relative error, as in a mean of PSNRs. The floor keeps bare crops from ruling.
        energy, floor = (part.square().mean((1, 2, 3), keepdim=True) for part in (error, scale))
        weight = scale / (energy + 0.1 * floor).sqrt()
        for example in torch.cat([planes, error / scale, weight], 1):
            if len(self._pool) * len(example) < _POOL_PLANES:
                self._pool.append(example.half().cpu())
            else:
                self._pool[self._rng.integers(len(self._pool))] = example.half().cpu()
            self._credit += _REUSE * example[0].numel()
