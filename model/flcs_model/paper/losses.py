"""The paper's equations 12 and 15 to 17. Each norm sums over an image, and the batch is averaged."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from flcs_model.paper.networks import Networks


@dataclass(frozen=True)
class Losses:
    pixels: Tensor  # || x_z - x ||_p^p
    likeness: Tensor  # || D(x_z) - D(x) ||^2
    size: Tensor  # || z ||^2
    latent: Tensor  # L_l, equation 17
    fooling: Tensor  # -log D(x_n)
    discriminator: Tensor  # L_D, equation 12

    @property
    def rebuilder(self) -> Tensor:
        """L_R, equation 15."""
        return self.pixels + self.likeness + self.fooling

    @property
    def encoder(self) -> Tensor:
        """L_E, equation 16, for the Sampler and the Solver."""
        return self.pixels + self.size + self.latent + self.likeness

    @property
    def joint(self) -> Tensor:
        """Its gradient is L_R's in the Rebuilder and L_E's in the encoder, so one pass serves both."""
        return self.encoder + self.fooling


def losses(networks: Networks, x: Tensor, jitter: Tensor, noise: Tensor | None) -> Losses:
    """`jitter` draws z and `noise` is n, both [batch, k] from N(0, 1). With no `noise`, x_n's terms are 0."""
    mu, sigma = networks.solver(networks.sampler(x))
    z = mu + sigma * jitter
    x_z = networks.rebuilder(z)
    real = networks.discriminator(x)
    fooling = judging = torch.zeros((), device=x.device)
    if noise is not None:
        fake = networks.discriminator(networks.rebuilder(noise))
        fooling = softplus(-fake).mean()  # -log sigmoid(fake), which cannot overflow
        judging = softplus(-real).mean() + softplus(fake).mean()
    return Losses(
        pixels=(x_z - x).abs().pow(networks.config.norm).sum((1, 2, 3)).mean(),
        likeness=(networks.discriminator(x_z).sigmoid() - real.sigmoid()).square().mean(),
        size=z.square().sum(1).mean(),
        latent=-0.5 * (1 + 2 * sigma.log() - sigma.square() - mu.square()).sum(1).mean(),
        fooling=fooling,
        discriminator=judging,
    )
