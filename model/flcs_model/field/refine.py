"""Latent refinement for the `field` preset: move z until the rebuilt image agrees with the measurements.

    minimise over z   || max(|Phi R(z) - y| - tolerance, 0) ||^2        by Polyak steps

Only the excess over the tolerance counts. The coarse quantiser moved the true measurements, so a penalty on
the whole difference would drag the image back to the linear one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from flcs_model.descent import slope
from flcs_model.field.evidence import Evidence
from flcs_model.field.sampler import TorchSampler

DEFAULT_STEPS = 6
_FINE = 7  # with a wider mean tolerance, below about quality 72, refinement gains too little for its time
_WORTHWHILE = 0.008  # by default, refine when the excess is this share of the correction's energy


def excess(sampler: TorchSampler, evidence: Evidence, image: Tensor) -> Tensor:
    """The field loss above, for each image of a batch."""
    beyond = ((sampler(image) - evidence.y).abs() - evidence.tolerance).clamp(min=0) * evidence.known
    total: Tensor = beyond.square().sum((1, 2, 3))
    return total


def default_steps(sampler: TorchSampler, evidence: Evidence, image: Tensor, correction: Tensor) -> Tensor:
    """For each image: DEFAULT_STEPS if its measurements are fine, and it contradicts them enough."""
    pays = evidence.tolerance.mean((1, 2, 3)) < _FINE
    if pays.any():
        pays &= excess(sampler, evidence, image) > _WORTHWHILE * correction.square().sum((1, 2, 3))
    return DEFAULT_STEPS * pays


def refine_latent(
    sampler: TorchSampler, evidence: Evidence, rebuild: Callable[[Tensor], Tensor], z: Tensor, steps: Tensor
) -> Tensor:
    """Descend for steps[i] steps on image i. A step that would raise an image's loss is not taken."""

    def misfit(z: Tensor) -> Tensor:
        return excess(sampler, evidence, rebuild(z))

    loss, gradient = slope(misfit, z)
    reach = torch.ones_like(loss)
    for step in range(int(steps.max())):
        # Polyak's step size, for a loss whose least value is zero, needs no tuning to the scene.
        size = reach * loss / gradient.square().sum((1, 2, 3)).clamp(min=1e-20)
        trial = z.detach() - size[:, None, None, None] * gradient
        trial_loss, trial_gradient = slope(misfit, trial)
        taken = (trial_loss < loss) & (step < steps)
        reach = torch.where(taken, (reach * 1.5).clamp(max=1.5), reach / 2)
        loss, mask = torch.where(taken, trial_loss, loss), taken[:, None, None, None]
        z, gradient = torch.where(mask, trial, z).detach(), torch.where(mask, trial_gradient, gradient)
    return z.detach()
