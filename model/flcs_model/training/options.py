"""What a training run is asked to do."""

import math
from dataclasses import dataclass
from pathlib import Path

from flcs_model.evaluate import check_rate
from flcs_model.model import Model
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Size

PARTS = ("sampler", "solver", "rebuilder")


@dataclass(frozen=True)
class Paper:
    """The paper preset's choices. None keeps the starting model's, or else takes the paper's."""

    width: int | None = None
    norm: int | None = None
    gaussian: bool | None = None
    frozen: frozenset[str] = frozenset()  # of PARTS
    steps: int | None = None  # in place of minutes


@dataclass(frozen=True)
class Options:
    minutes: float = 10
    size: Size | None = None
    start: Path | None = None  # the model to improve; for the field preset, the starter by default
    scratch: bool = False
    keep_sampler: bool = False
    backdrop: bool = True
    rate: float | None = None  # field: also train for unquantised measurements at this rate
    seed: int = 0
    device: str | None = None
    paper: Paper | None = None  # None for the field preset
    in_use: Model | None = None  # the nodes' own model, which takes the starter's place
    second_pass: bool = False  # field: train the second pass's network, and nothing else

    def check(self) -> None:
        if not (math.isfinite(self.minutes) and self.minutes > 0):
            raise InputError(f"`minutes` must be more than 0, not {self.minutes:g}.", "minutes")
        if self.rate is not None:
            check_rate(self.rate)
        if self.second_pass and (self.paper or self.scratch):
            raise InputError(
                "`second_pass` trains a part of a field model that exists. Make the model first, without it.",
                "second_pass",
            )
        if not self.paper and self.scratch and (self.start or self.keep_sampler):
            raise InputError(
                "`scratch` starts from nothing, so it cannot go with `from` or `keep_sampler`.",
                "scratch",
                "from",
                "keep_sampler",
            )

    @property
    def request(self) -> str:
        """The options that say where the run starts, which a resumed run must repeat."""
        words = ["--scratch"] * self.scratch + ["--keep-sampler"] * self.keep_sampler
        words += ["--second-pass"] * self.second_pass
        values: dict[str, object] = {"from": self.start}
        if paper := self.paper:
            phi = {True: "gaussian", False: "learned", None: None}[paper.gaussian]
            values |= {
                "preset": "paper",
                "rate": self.rate,
                "width": paper.width,
                "norm": paper.norm,
                "phi": phi,
            }
            words += [f"--freeze {part}" for part in sorted(paper.frozen)]
        return " ".join(words + [f"--{name} {value}" for name, value in values.items() if value is not None])
