"""Every method of the tables as a measurement matrix and a way back, with its models trained on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from flcs_model.load import load_model
from flcs_model.paper.model import PaperModel, rows_at, to_signal
from flcs_model.tables import baselines
from flcs_model.training.footage import HELD_PHOTOS, Footage
from flcs_model.training.loop import Checkpoint
from flcs_model.training.run import Options, Paper, train
from flcs_shared.codec.tiles import to_tiles
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.console import say

# FLCS is the paper's FLCS-L1, FLCS-S and "Ours". Values are (p, whether Phi is Gaussian).
VARIANTS = {"FLCS": (1, False), "FLCS-L2": (2, False), "FLCS-G": (1, True)}
UNREFINED = "FLCS, Solver only"
_PRIORS: dict[str, Callable[[baselines.Gaussian, Tensor], Tensor]] = {
    "TVAL3": baselines.tval3,
    "GAP-TV": baselines.gap_tv,
    "D-AMP": baselines.d_amp,
    "Lasso": baselines.lasso,
}
BASELINES = (*_PRIORS, "CSGM", "PCA")
METHODS = (*VARIANTS, UNREFINED, *BASELINES)


@dataclass(frozen=True)
class Budget:
    width: int
    steps: int
    share: bool  # the lower rates keep the highest rate's Rebuilder, and train the rest for a quarter as long
    rates: tuple[float, ...]  # falling

    def steps_at(self, rate: float) -> int:
        return -(-self.steps // 4) if self.share and rate < self.rates[0] else self.steps


class Methods:
    def __init__(self, training: Rgb, folder: Path, budget: Budget) -> None:
        self._training, self._folder, self._budget = training, folder, budget

    def prepare(self, name: str, rate: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Phi, and the function from y to tiles."""
        if name in VARIANTS:
            model = self._load(name, rate)
            return model.phi, model.solve
        if name == UNREFINED:
            model = self._load("FLCS", rate)
            return model.phi, partial(model.solve, steps=0)
        if name == "PCA":
            return self._pca.phi(rows_at(rate)), self._pca.recover
        sensor = baselines.Gaussian(rows_at(rate))
        if name == "CSGM":  # with FLCS's own generator, so that only Phi and the search differ
            model = self._load("FLCS", self._budget.rates[0])
            phi = sensor.phi.to(model.device)
            return phi, partial(baselines.csgm, model.networks["rebuilder"], phi)
        _ = sensor.a  # made here, outside the time of recovery
        return sensor.phi, partial(_PRIORS[name], sensor)

    @cached_property
    def _pca(self) -> baselines.Pca:
        say("Fitting PCA.")
        return baselines.Pca(
            to_signal(to_tiles(np.concatenate(self._training))), rows_at(self._budget.rates[0])
        )

    def _load(self, variant: str, rate: float) -> PaperModel:
        model = load_model(self._trained(variant, rate))
        assert isinstance(model, PaperModel)
        return model

    def _trained(self, variant: str, rate: float) -> Path:
        budget, out = self._budget, self._folder / f"{variant}-{rate:g}.flcs".lower()
        if out.exists() and not Checkpoint(out).path.exists():
            return out
        start = self._trained(variant, budget.rates[0]) if budget.share and rate < budget.rates[0] else None
        frozen = frozenset(["rebuilder"] if start else [])
        paper = Paper(budget.width, *VARIANTS[variant], frozen, budget.steps_at(rate))
        say(f"Training {variant} at rate {rate:g} for {paper.steps:,} steps.")
        # The last model is kept whatever it scores, so checks only show progress and need no test image.
        footage = Footage([list(self._training)], [list(self._training[:HELD_PHOTOS])], photos=True)
        result = train(footage, out, Options(start=start and start.resolve(), rate=rate, paper=paper))
        if result.interrupted:
            raise KeyboardInterrupt
        say(f"Trained in {result.cpu_seconds:.0f} CPU seconds.")
        return out
