"""From measurements to the latent z and on to the image. Refinement moves z until the two agree:

    minimise over z   || max(|Phi R(z) - y| - tolerance, 0) ||^2        by Polyak steps

Only the excess over the tolerance counts. The coarse quantiser moved the true measurements, so a penalty on
the whole difference would drag the image back to the linear one.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from flcs_model.field.evidence import Evidence
from flcs_model.field.networks import Decoder
from flcs_model.field.sampler import TorchSampler
from flcs_model.model import slope

DEFAULT_STEPS = 6
_FINE = 7  # with a wider mean tolerance, below about quality 72, refinement gains too little for its time
_FINE_SECOND = 4.5  # the second pass is nearer the truth, and gains from it only from about quality 85
_PULL = 0.5  # the share of the excess that `pull` takes away
_WORTHWHILE = 0.008  # by default, refine when the excess is this share of the correction's energy


class Problem:
    """The evidence of a batch. Latents are [batch, channel, height / 2, width / 2]."""

    def __init__(
        self, phi: TorchSampler, decoder: Decoder, evidence: Evidence, neighbours: Tensor | None = None
    ) -> None:
        self._phi, self._decoder, self._evidence = phi, decoder, evidence
        self._planes, picture, self._scale = evidence.planes(phi)
        self._fine = _FINE if neighbours is None else _FINE_SECOND
        if neighbours is not None:
            self._planes = torch.cat([self._planes, neighbours.to(picture.device)], 1)
        self._linear = phi.squares(picture)

    def solve(self) -> Tensor:
        z: Tensor = self._decoder.solver(self._planes.contiguous(memory_format=torch.channels_last))
        return z

    def quick_image(self, decoder: Callable[[Tensor], Tensor]) -> Tensor:
        """The image from a decoder that does not show its z."""
        return self.image(self._scale * decoder(self._planes))

    def fine(self) -> Tensor:
        """For each image: whether its measurements are fine enough for refinement to pay."""
        return self._evidence.tolerance.mean((1, 2, 3)) < self._fine

    def correction(self, z: Tensor) -> Tensor:
        """What the Rebuilder adds to Phi^T y, in 2x2 RGB squares."""
        return self._scale * self._decoder.rebuilder.forward(z).float()

    def image(self, correction: Tensor) -> Tensor:
        """[batch, 3, height, width], less 128."""
        return functional.pixel_shuffle(self._linear + correction, 2)

    def misfit(self, z: Tensor) -> Tensor:
        return excess(self._phi, self._evidence, self.image(self.correction(z)))

    def default_steps(self, correction: Tensor) -> Tensor:
        """For each image: DEFAULT_STEPS if its measurements are fine, and it contradicts them enough."""
        pays = self.fine()
        if pays.any():
            misfit = excess(self._phi, self._evidence, self.image(correction))
            pays &= misfit > _WORTHWHILE * correction.square().sum((1, 2, 3))
        return DEFAULT_STEPS * pays

    def refine(self, z: Tensor, steps: Tensor) -> Tensor:
        """Descend for `steps`, of all images or of each. A step that would raise a loss is not taken."""
        loss, gradient = slope(self.misfit, z)
        reach = torch.ones_like(loss)
        for step in range(int(steps.max())):
            # Polyak's step size, for a loss whose least value is zero, needs no tuning to the scene.
            size = reach * loss / gradient.square().sum((1, 2, 3)).clamp(min=1e-20)
            trial = z.detach() - size[:, None, None, None] * gradient
            trial_loss, trial_gradient = slope(self.misfit, trial)
            taken = (trial_loss < loss) & (step < steps)
            reach = torch.where(taken, (reach * 1.5).clamp(max=1.5), reach / 2)
            loss, mask = torch.where(taken, trial_loss, loss), taken[:, None, None, None]
            z, gradient = torch.where(mask, trial, z).detach(), torch.where(mask, trial_gradient, gradient)
        return z.detach()


def excess(sampler: TorchSampler, evidence: Evidence, image: Tensor) -> Tensor:
    """The loss above, for each image of a batch."""
    return _beyond(sampler, evidence, image).square().sum((1, 2, 3))


def pull(sampler: TorchSampler, evidence: Evidence, image: Tensor) -> Tensor:
    """One step down the same loss, on the image itself. It needs no network, and helps at any quality."""
    return image - _PULL * sampler.adjoint(_beyond(sampler, evidence, image))


def _beyond(sampler: TorchSampler, evidence: Evidence, image: Tensor) -> Tensor:
    error: Tensor = sampler(image) - evidence.y
    return (error - error.clamp(-evidence.tolerance, evidence.tolerance)) * evidence.known
