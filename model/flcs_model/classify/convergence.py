"""What a solver reports of its own progress."""

from typing import NamedTuple


class Convergence(NamedTuple):
    """`history` is the (round, objective) at each check. `gap` is the relative residual at the last one."""

    history: list[tuple[int, float]]
    gap: float
    converged: bool

    @property
    def rounds(self) -> int:
        return self.history[-1][0]

    @property
    def objective(self) -> float:
        return self.history[-1][1]
