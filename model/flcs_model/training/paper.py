"""Trains the paper preset as its section 4.1 does: Adam at 0.001 on batches of 32 tiles.

The losses are the paper's equations 12 and 15 to 17. Each norm sums over an image, and the batch is averaged.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from flcs_model.metrics import psnr
from flcs_model.model import choose_device
from flcs_model.paper.model import PaperModel, as_images, from_signal, rows_at, to_signal
from flcs_model.paper.networks import LATENT, Config, Networks
from flcs_model.training.footage import Clip, Footage
from flcs_model.training.loop import Loop, Result
from flcs_model.training.options import PARTS, Options
from flcs_shared.codec.sampler import PaperSampler
from flcs_shared.codec.tiles import TILE, to_tiles
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb

BATCH, LEARNING_RATE = 32, 0.001
DEFAULT_RATE = 0.1
_JUDGED_TILES = 128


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


@dataclass(frozen=True)
class Plan:
    config: Config
    trained: frozenset[str]  # of PARTS
    inherited: frozenset[str]  # the parts that start as the origin's


def plan_paper(loop: Loop[PaperModel], options: Options) -> Plan:
    """What the options ask of the starting model, or why they cannot be met."""
    paper, origin = options.paper, loop.origin
    assert paper
    rows = None if options.rate is None else rows_at(options.rate)
    asked = {"measurements": rows, "width": paper.width, "norm": paper.norm, "gaussian": paper.gaussian}
    before = origin.config if origin else Config(rows_at(DEFAULT_RATE))
    config = replace(before, **{name: value for name, value in asked.items() if value is not None})  # type: ignore[arg-type]
    frozen = paper.frozen | (set() if loop.progress.train_sampler else {"sampler"})
    trained = frozenset(PARTS) - frozen - ({"sampler"} if config.gaussian else set())
    if not trained:
        raise InputError(
            "Every part is frozen, so there is nothing to train. Leave out a `freeze`.", "freeze"
        )
    if origin is None:
        if frozen:
            raise InputError("A frozen part must come from a model. Give it with `from`.", "from")
        return Plan(config, trained, frozenset())
    inherited = frozen if options.scratch and not loop.resumed else frozenset(PARTS)
    if config.width != before.width and "rebuilder" in inherited:
        raise InputError(f"The starting model has `width` {before.width}, which cannot change.", "width")
    if (config.measurements, config.gaussian) != (before.measurements, before.gaussian):
        if frozen & {"sampler", "solver"}:
            raise InputError(
                "Another rate or kind of Phi needs a new Sampler and Solver. "
                "Train both, with `from` and a new `out`.",
                "from",
                "out",
            )
        if config.gaussian != before.gaussian:
            inherited -= {"sampler", "solver"}
    return Plan(config, trained, inherited)


def train_paper(loop: Loop[PaperModel], plan: Plan, footage: Footage, device: str | None) -> Result:
    trainer = PaperTrainer(plan, loop.origin, footage.training, loop.rng, device)

    def phases() -> None:
        loop.phase("paper model", (0, 1), lambda _: trainer.step(), trainer.model)

    model = trainer.model()
    return loop.run(model, loop.load_best() or model, _Judge(footage.validation), phases, last=True)


class PaperTrainer:
    def __init__(
        self,
        plan: Plan,
        origin: PaperModel | None,
        clips: Sequence[Clip],
        rng: np.random.Generator,
        device: str | None,
    ) -> None:
        self._images, self._rng, self._plan = [image for clip in clips for image in clip], rng, plan
        self._device = choose_device(device)
        self.networks = networks = Networks(plan.config)
        networks.rebuilder.start_smooth()
        if origin:
            _inherit(networks, origin, plan.inherited)
        networks.to(self._device)
        for part in PARTS:
            trained = part in plan.trained
            networks.get_submodule(part).train(trained).requires_grad_(trained)
        # A frozen Phi keeps its file, and so its id.
        keeps = (
            origin and "sampler" in plan.inherited and origin.config.measurements == plan.config.measurements
        )
        self._fixed = (
            None if "sampler" in plan.trained else origin.sampler if origin and keeps else self._sampler()
        )
        self._adversarial = "rebuilder" in plan.trained
        self._judges = list(networks.discriminator.requires_grad_(False).parameters())
        self._makers = [parameter for parameter in networks.parameters() if parameter.requires_grad]
        networks.discriminator.requires_grad_(self._adversarial)
        self._optimiser = torch.optim.Adam([*self._makers, *self._judges], LEARNING_RATE, fused=True)

    def step(self) -> None:
        x = as_images(to_signal(draw_tiles(self._images, self._rng, BATCH))).to(self._device)
        jitter, noise = torch.randn(2, BATCH, LATENT, device=self._device)
        terms = losses(self.networks, x, jitter, noise if self._adversarial else None)
        self._optimiser.zero_grad()
        if self._adversarial:
            terms.discriminator.backward(inputs=self._judges, retain_graph=True)
        terms.joint.backward(inputs=self._makers)
        self._optimiser.step()

    def model(self) -> PaperModel:
        parts = nn.ModuleDict(
            {name: part for name, part in self.networks.named_children() if name != "sampler"}
        )
        return PaperModel(
            self._fixed or self._sampler(), self._plan.config, copy.deepcopy(parts), str(self._device)
        )

    def _sampler(self) -> PaperSampler:
        return PaperSampler.of(self.networks.sampler.phi.detach().cpu().numpy())


def draw_tiles(images: Sequence[Rgb], rng: np.random.Generator, count: int) -> Rgb:
    """Tiles [count, n], each from any place in any image."""
    crops = []
    for index in rng.integers(len(images), size=count):
        top, left = rng.integers(np.array(images[index].shape[:2]) - TILE + 1)
        crops.append(images[index][top : top + TILE, left : left + TILE])
    return to_tiles(np.concatenate(crops))


@torch.no_grad()
def _inherit(networks: Networks, origin: PaperModel, parts: frozenset[str]) -> None:
    """Copy these parts in. At another rate, the measurements that both models have carry over."""
    rows = min(networks.config.measurements, origin.config.measurements)
    if "sampler" in parts:
        networks.sampler.phi[:rows] = origin.phi[:rows]
    if "solver" in parts:
        state = origin.networks["solver"].state_dict()
        first = state["hidden.0.weight"][:, :rows]
        state["hidden.0.weight"] = nn.functional.pad(first, (0, networks.config.measurements - rows))
        networks.solver.load_state_dict(state)
    if "rebuilder" in parts:
        for name in ("rebuilder", "discriminator"):
            networks.get_submodule(name).load_state_dict(origin.networks[name].state_dict())


class _Judge:
    """The PSNR of R(Sv(Sp(x))), which is Algorithm 1's start and costs a two-hundredth of it."""

    psnr = 0.0

    def __init__(self, clips: Sequence[Clip]) -> None:
        images = [image for clip in clips for image in clip]
        self._tiles = draw_tiles(images, np.random.default_rng(0), _JUDGED_TILES)

    def score(self, model: PaperModel) -> float:
        rebuilt = from_signal(model.solve(to_signal(self._tiles).to(model.device) @ model.phi.T, 0))
        self.psnr = float(
            np.mean([psnr(a[None], b[None]) for a, b in zip(self._tiles, rebuilt, strict=True)])
        )
        return self.psnr

    def summary(self) -> str:
        return f"{self.psnr:.2f} dB before refinement"
