"""The paper's figures for one data set: accuracy, convergence and coding matrices."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from flcs_model.classify.base import Verdict
from flcs_server.classify.protocol import PAPER, Run, by_method


def save_plots(runs: Sequence[Run], verdicts: Mapping[str, Verdict], out: Path) -> None:
    figures = {"accuracy": _accuracy(runs)}
    if PAPER in verdicts:
        figures["convergence"] = _convergence(verdicts[PAPER])
    if verdicts:
        figures["codes"] = _codes(verdicts)
    for kind, figure in figures.items():
        figure.suptitle(runs[0].data, parse_math=False)
        figure.savefig(out / f"{runs[0].data}-{kind}.png", dpi=100)


def _accuracy(runs: Sequence[Run]) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Training samples (%)", ylabel="Accuracy (%)")
    for method, cells in by_method(runs).items():
        shares = sorted(cells)
        percents = 100 * np.array([[run.accuracy for run in cells[share]] for share in shares])
        style = {"color": "black", "linewidth": 2.5} if method == PAPER else {}
        axes.plot(100 * np.array(shares), percents.mean(axis=1), "o-", label=method, **style)  # type: ignore[arg-type]
    axes.set_xticks(sorted({100 * run.share for run in runs}))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure


def _convergence(verdict: Verdict) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    reports = {"Algorithm 1: the graph": verdict.graph[0], "Algorithm 2: the codes": verdict.coding[0]}
    for place, (title, report) in enumerate(reports.items(), 1):
        axes = figure.add_subplot(1, 2, place, title=title, xlabel="Round", ylabel="Objective")
        axes.plot(*zip(*report.history, strict=True), "o-")
        axes.grid(alpha=0.3)
    return figure


def _codes(verdicts: Mapping[str, Verdict]) -> Figure:
    """Both axes are in order of class, so good codes lie in blocks on the diagonal."""
    across = min(len(verdicts), 3)
    down = -(-len(verdicts) // across)
    figure = Figure(figsize=(4.5 * across, 4.3 * down), layout="constrained")
    for place, (method, verdict) in enumerate(verdicts.items(), 1):
        assert verdict.codes is not None
        sizes = np.abs(verdict.codes.T)
        axes = figure.add_subplot(down, across, place, title=method, xlabel="Test sample", ylabel="Atom")
        darkest = 0.2 * float(sizes.max(axis=0).mean())
        axes.imshow(sizes, cmap="Greys", vmin=0, vmax=darkest, aspect="auto", interpolation_stage="rgba")
    return figure
