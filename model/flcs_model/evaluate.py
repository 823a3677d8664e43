"""Quality from a share of exact measurements, with no quantiser and no earlier frames."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from flcs_model.evidence import Evidence
from flcs_model.metrics import psnr, ssim
from flcs_model.model import Model, from_pixels, to_pixels
from flcs_shared.body import FrameFormat
from flcs_shared.errors import InputError
from flcs_shared.layout import BLOCK, Pixels
from flcs_shared.slices import tile_pixels


@dataclass(frozen=True)
class Evaluation:
    psnr: float
    ssim: float
    images: int
    rate: float  # measurements taken for each value of the images, never more than was asked for


def evaluate(model: Model, images: Iterable[Pixels], rate: float, refine: int | None = None) -> Evaluation:
    if not 0 < rate <= 1:
        raise InputError(f"--rate is a share of the image's values, above 0 and at most 1, not {rate:g}.")
    scores = []
    for image in images:
        form = FrameFormat.of(model.sampler.id, image.shape[1], image.shape[0])
        whole = form.grid[0] * form.grid[1] * BLOCK * BLOCK * 3
        rows = model.rows_at(rate * image.size / whole)  # padding to whole blocks is paid for
        rebuilt = np.empty_like(image)
        for tile in form.tiles:
            y = model.phi(from_pixels(tile_pixels(image, tile)[None]).to(model.device))
            tile.paste(to_pixels(model.solve(Evidence.exact(y, rows), refine))[0], rebuilt)
        taken = len(rows) * form.grid[0] * form.grid[1] / image.size
        scores.append((psnr(image, rebuilt), ssim(image, rebuilt), taken))
    if not scores:
        raise InputError("None of the images could be read.")
    mean_psnr, mean_ssim, taken = np.mean(scores, axis=0).tolist()
    return Evaluation(mean_psnr, mean_ssim, len(scores), taken)
