"""Quality from a share of exact measurements, with no quantiser and no earlier frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from flcs_model.metrics import psnr, ssim
from flcs_model.model import Model
from flcs_shared.codec.body import FrameFormat
from flcs_shared.codec.layout import Pixels
from flcs_shared.errors import InputError

_BATCH_PIXELS = 64 * 64 * 64


@dataclass(frozen=True)
class Evaluation:
    psnr: float
    ssim: float
    images: int
    rate: float  # measurements taken for each value of the images


def evaluate(model: Model, images: Iterable[Pixels], rate: float, refine: int | None = None) -> Evaluation:
    if not 0 < rate <= 1:
        raise InputError(f"--rate is a share of the image's values, above 0 and at most 1, not {rate:g}.")
    scores = [
        (psnr(image, rebuilt), ssim(image, rebuilt), taken / image.size)
        for batch in _batches(images)
        for image, (rebuilt, taken) in zip(batch, model.sense(batch, rate, refine), strict=True)
    ]
    if not scores:
        raise InputError("None of the images could be read.")
    mean_psnr, mean_ssim, share = np.mean(scores, axis=0).tolist()
    return Evaluation(mean_psnr, mean_ssim, len(scores), share)


def _batches(images: Iterable[Pixels]) -> Iterator[list[Pixels]]:
    batch, pixels = [], 0
    for image in images:
        FrameFormat.of("", image.shape[1], image.shape[0])  # refuses a size that no node could send
        batch.append(image)
        if (pixels := pixels + image.size // 3) >= _BATCH_PIXELS:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch
