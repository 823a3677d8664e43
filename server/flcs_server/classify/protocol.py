"""The paper's experiment and its plots: random splits of each data set, for its method and for the peers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from flcs_model.classify import samples
from flcs_model.classify.estimators import BATCH, Coder, Verdict
from flcs_model.classify.features import PixelFeatures, Projection
from flcs_model.classify.fit import class_numbers
from flcs_model.classify.samples import Indices, Matrix, Selection
from flcs_model.classify.search import METHODS, Search, Setting
from flcs_server.classify.examples import read_examples
from flcs_shared.errors import InputError
from flcs_shared.terminal.console import progress
from flcs_shared.terminal.text import layout

SHARES = (0.3, 0.4, 0.5)
PAPER = "self-supervised"
COMPARED = (PAPER, "self-supervised-discriminant", "src", "crc", "llc", "linear-svm", "rbf-svm")

_FOR_TUNING = 1250


class Run(NamedTuple):
    """`seconds` is the CPU time to fit and predict, without PCA and tuning."""

    data: str
    share: float
    split: int
    method: str
    whiten: float
    parameters: dict[str, object]
    accuracy: float
    seconds: float
    converged: bool


def data_sets(sources: Sequence[Path]) -> dict[str, Path]:
    """A folder that holds .npz files stands for those."""
    paths = [path for source in sources for path in sorted(source.glob("[!.]*.npz")) or [source]]
    named = {path.resolve().stem: path for path in paths}
    if len(named) < len(paths):
        raise InputError("Two of the data sets have the same name. Rename one.")
    return named


def check(shares: Sequence[float], methods: Sequence[str]) -> None:
    if not all(0 < share < 1 for share in shares):
        raise InputError("--train must be a share between 0 and 1, such as 0.5.")
    if not set(methods) <= set(METHODS):
        raise InputError(f"--method must be one of {', '.join(METHODS)}.")


class Experiment:
    def __init__(self, name: str, source: Path) -> None:
        examples = read_examples(source)
        self.name = name
        classes, self._targets = class_numbers(examples.labels)
        some = Selection(examples.images, samples.at_most(self._targets, _FOR_TUNING, 0))
        self._rows = PixelFeatures.suited_to(some)(examples.images)
        self._dimensions = 200 if len(classes) >= 30 else 100  # the paper's, for its faces and for the others

    def runs(self, shares: Sequence[float], count: int, methods: Sequence[str]) -> Iterator[Run]:
        """Each method is tuned anew for each split, by cross-validation within its training part."""
        for share, seed in progress(list(product(shares, range(count))), self.name):
            train, test, projection = self._split(share, seed)
            some = train[samples.at_most(self._targets[train], _FOR_TUNING, seed)]
            if np.bincount(self._targets[some]).max() < 2 or not len(test):
                raise InputError(f"{self.name} has too few examples of each class to tune on {share:.0%}.")
            search = Search(self._rows[some], self._targets[some], self._dimensions)
            components = projection.components(self._rows)
            for method in methods:
                if len(train) > METHODS[method].most:
                    raise InputError(f"{method} takes up to {METHODS[method].most:,} examples to train on.")
                setting = search.choose(method)
                rows = projection.whitened(setting.whiten).finish(components)
                start = time.process_time()
                verdict = setting.estimator().fit(rows[train], self._targets[train]).explain(rows[test])
                seconds = time.process_time() - start
                accuracy = float((verdict.scores.argmax(axis=1) == self._targets[test]).mean())
                tuned = setting.whiten, dict(setting.parameters)
                yield Run(self.name, share, seed, method, *tuned, accuracy, seconds, verdict.converged)

    def details(self, runs: Sequence[Run]) -> dict[str, Verdict]:
        """The coding methods again on the first split of the largest share, with one batch in class order."""
        share = max(run.share for run in runs)
        train, test, projection = self._split(share, 0)
        test = test[:BATCH][np.argsort(self._targets[test[:BATCH]], kind="stable")]
        verdicts = {}
        for run in runs:
            estimator = Setting(run.method, run.parameters).estimator()
            if (run.share, run.split) == (share, 0) and isinstance(estimator, Coder):
                rows: Matrix = projection.whitened(run.whiten)(self._rows)
                estimator.fit(rows[train], self._targets[train])
                verdicts[run.method] = estimator.explain(rows[test], codes=True)
        return verdicts

    def _split(self, share: float, seed: int) -> tuple[Indices, Indices, Projection]:
        train, test = samples.split(self._targets, seed, share)
        return train, test, Projection.fit(self._rows[train], self._dimensions)


def by_method(runs: Sequence[Run]) -> dict[str, dict[float, list[Run]]]:
    """One data set's runs, by method and then by share."""
    grouped: dict[str, dict[float, list[Run]]] = {}
    for run in runs:
        grouped.setdefault(run.method, {}).setdefault(run.share, []).append(run)
    return grouped


def render(runs: Sequence[Run]) -> str:
    """One data set's accuracies in percent, and the seconds at its largest share."""
    shares = sorted({run.share for run in runs})
    rows = [[runs[0].data, *(f"{share:.0%}" for share in shares), "seconds"]]
    for method, cells in by_method(runs).items():
        percents = ([100 * run.accuracy for run in cells[share]] for share in shares)
        texts = (
            f"{mean(some):.2f}" + (f" +- {stdev(some):.2f}" if len(some) > 1 else "") for some in percents
        )
        note = "" if all(run.converged for cell in cells.values() for run in cell) else " (not converged)"
        rows.append([method + note, *texts, f"{mean(run.seconds for run in cells[shares[-1]]):.2f}"])
    return layout(rows)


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
