"""Muon (Jordan et al., 2024) for weight matrices and kernels, with Adam for the rest.

It learns much more than Adam alone in a few CPU minutes. torch.optim.Muon takes no convolution kernels and
works in bfloat16, which most CPUs emulate slowly.
"""

import torch
from torch import Tensor, nn


class Muon:
    def __init__(self, network: nn.Module, decay: float, plain: Tensor | None = None) -> None:
        """Adam takes the vectors, and the one matrix `plain`."""
        matrices = [p for p in network.parameters() if p.ndim > 1 and p is not plain]
        others = [p for p in network.parameters() if p.ndim == 1 or p is plain]
        self._decay = decay
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        self._adam = torch.optim.Adam(others, betas=(0.9, 0.99))

    def step(self, loss: Tensor, rate: float) -> None:
        """Descend `loss`. `rate` is on Adam's scale."""
        parameters = [*self._momenta, *self._adam.param_groups[0]["params"]]
        loss.backward()
        if torch.isfinite(nn.utils.clip_grad_norm_(parameters, 1.0)):
            self._adam.param_groups[0]["lr"] = rate
            self._adam.step()
            with torch.no_grad():
                for matrix, momentum in self._momenta.items():
                    if matrix.grad is not None:
                        momentum.lerp_(matrix.grad, 0.07)
                        update = _orthogonal(matrix.grad.lerp(momentum, 0.93).flatten(1))
                        matrix.mul_(1 - self._decay * rate)
                        matrix.sub_(update.reshape(matrix.shape), alpha=rate * 0.2 * max(update.shape) ** 0.5)
        for parameter in parameters:
            parameter.grad = None


def _orthogonal(matrix: Tensor) -> Tensor:
    """Push the singular values towards one, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
