"""Gradient descent on a batch of latents, which the refinement of both presets uses."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]  # from a batch of z to a loss for each


def slope(loss: Loss, z: Tensor) -> tuple[Tensor, Tensor]:
    """Each loss and its gradient. The images of a batch share no z, so one backward pass gives them all."""
    with torch.enable_grad():
        losses = loss(z := z.detach().requires_grad_())
        return losses.detach(), torch.autograd.grad(losses.sum(), z)[0]


def adam(loss: Loss, z: Tensor, steps: int, rate: float) -> Tensor:
    """The paper's Algorithm 1. Adam treats each number apart, so a batch moves as each image would alone."""
    z = z.detach().clone()
    optimiser = torch.optim.Adam([z], rate)
    for _ in range(steps):
        z.grad = slope(loss, z)[1]
        optimiser.step()
    return z
