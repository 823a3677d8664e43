"""The methods that cross-validation chooses among, and the settings that it tries for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flcs_model.classify.base import Estimator
from flcs_model.classify.coders import CRC, LLC, SRC, SelfSupervisedSparseCoding
from flcs_model.classify.machines import LinearSVM, RbfSVM

WHITENING = (0.0, 0.5, 1.0)


class Method(NamedTuple):
    """The first of `grid` is the one at which whitening is chosen. A method that `follows` another takes
    that one's whitening and parameters, and adds its own. `most` is a limit on the training samples."""

    estimator: type[Estimator]
    grid: Sequence[Mapping[str, Any]]
    follows: str | None = None
    most: int = 10_000


METHODS = {
    "linear-svm": Method(LinearSVM, [{"C": c} for c in (3.0, 0.3, 30.0)], most=10**6),
    "rbf-svm": Method(RbfSVM, [{"gamma": gamma} for gamma in (0.5, 0.2, 1.5)]),
    "crc": Method(CRC, [{"c": c} for c in (0.3, 0.01, 3.0)]),
    "llc": Method(LLC, [{"neighbours": count} for count in (20, 5, 60)]),
    "src": Method(SRC, [{"eta": eta} for eta in (0.01, 0.001, 0.1)]),
    "self-supervised": Method(SelfSupervisedSparseCoding, [{}], follows="src"),
    "self-supervised-neighbours": Method(
        SelfSupervisedSparseCoding, [{"graph": "neighbours", "xi": 0.3}], follows="src"
    ),
    "self-supervised-discriminant": Method(
        SelfSupervisedSparseCoding, [{"graph": "discriminant", "xi": 2.0}], follows="src"
    ),
}


@dataclass(frozen=True)
class Setting:
    method: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    whiten: float = 0.5

    def estimator(self) -> Estimator:
        return METHODS[self.method].estimator(**self.parameters)

    def __str__(self) -> str:
        numbers = {name: value for name, value in self.parameters.items() if not isinstance(value, str)}
        listed = ", ".join(
            f"{name} {value:g}" for name, value in (numbers | {"whitening": self.whiten}).items()
        )
        return f"{self.method} ({listed})"
