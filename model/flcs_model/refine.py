"""Latent refinement: move z until the rebuilt image agrees with the measurements.

    minimise over z   || max(|Phi R(z) - y| - tolerance, 0) ||^2

Only the excess over the tolerance counts. The quantiser moved the true measurements, so a penalty on the
whole difference would drag the image back to the linear one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from flcs_model.evidence import Evidence
from flcs_model.sampler import TorchSampler

DEFAULT_STEPS = 6
_FINE = 7  # with a wider mean tolerance, below about quality 72, refinement gains too little for its time
_WORTHWHILE = 0.008  # by default, refine when the excess is this share of the correction's energy


def excess(sampler: TorchSampler, evidence: Evidence, image: Tensor) -> Tensor:
    """The loss above, for each image of a batch."""
    beyond = ((sampler(image) - evidence.y).abs() - evidence.tolerance).clamp(min=0) * evidence.known
    total: Tensor = beyond.square().sum((1, 2, 3))
    return total


def default_steps(sampler: TorchSampler, evidence: Evidence, image: Tensor, correction: Tensor) -> Tensor:
    """For each image: DEFAULT_STEPS if its measurements are fine, and it contradicts them enough."""
    pays = evidence.tolerance.mean((1, 2, 3)) < _FINE
    if pays.any():
        pays &= excess(sampler, evidence, image) > _WORTHWHILE * correction.square().sum((1, 2, 3))
    return DEFAULT_STEPS * pays


def refine(
    sampler: TorchSampler, evidence: Evidence, rebuild: Callable[[Tensor], Tensor], z: Tensor, steps: Tensor
) -> Tensor:
    """Descend for steps[i] steps on image i. A step that would raise an image's loss is not taken."""

    def slope(z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            loss = excess(sampler, evidence, rebuild(z.requires_grad_()))
            return loss.detach(), torch.autograd.grad(loss.sum(), z)[0]

    loss, gradient = slope(z := z.detach())
    reach = torch.ones_like(loss)
    for step in range(int(steps.max())):
        # Polyak's step size, for a loss whose least value is zero, needs no tuning to the scene.
        size = reach * loss / gradient.square().sum((1, 2, 3)).clamp(min=1e-20)
        trial = z.detach() - size[:, None, None, None] * gradient
        trial_loss, trial_gradient = slope(trial)
        taken = (trial_loss < loss) & (step < steps)
        reach = torch.where(taken, (reach * 1.5).clamp(max=1.5), reach / 2)
        loss, mask = torch.where(taken, trial_loss, loss), taken[:, None, None, None]
        z, gradient = torch.where(mask, trial, z).detach(), torch.where(mask, trial_gradient, gradient)
    return z.detach()
