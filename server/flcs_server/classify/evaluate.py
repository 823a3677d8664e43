"""Accuracy on examples that the classifier was not fitted on, and what `fit` and `evaluate` print."""

from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import Any

import numpy as np

from flcs_model.classify import samples
from flcs_model.classify.classifier import Classifier
from flcs_model.classify.estimators import UNKNOWN
from flcs_model.classify.fit import Fitted, Options, class_numbers, fit
from flcs_model.classify.samples import fingerprints
from flcs_server.classify.examples import Examples
from flcs_shared.errors import InputError
from flcs_shared.terminal.console import say
from flcs_shared.terminal.text import layout


@dataclass
class Evaluation:
    """`answers` counts (true label, answer) over all the splits."""

    splits: list[dict[str, Any]] = field(default_factory=list)
    answers: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, classifier: Classifier, test: Examples, trained: int | None = None) -> None:
        """Pictures that the classifier was fitted on are left out."""
        fresh = np.flatnonzero(~np.isin(fingerprints(test.images), classifier.examples))
        if not len(fresh):
            raise InputError("The classifier was fitted on every picture that is left to test. Give others.")
        if seen := len(test.labels) - len(fresh):
            say(f"Left out of the test, since the classifier was fitted on them or on copies: {seen}.")
        test = test.select(fresh)
        prediction = classifier.predict(test.images)
        pairs = list(zip(test.labels, prediction.labels, strict=True))
        self.answers.update(pairs)
        right = (
            answer == (truth if truth in classifier.classes else UNKNOWN) for truth, answer in pairs
        )  # For a class that it was never shown, "unknown" is the right answer.
        self.splits.append(
            {
                "accuracy": sum(right) / len(pairs),
                "train": trained,
                "test": len(pairs),
                "features": str(classifier.features),
                "method": str(classifier.setting),
                "converged": prediction.verdict.converged,
            }
        )

    def summary(self) -> dict[str, Any]:
        accuracies = [split["accuracy"] for split in self.splits]
        confusion: dict[str, dict[str, int]] = {}
        for (truth, answer), count in sorted(self.answers.items()):
            confusion.setdefault(truth, {})[answer] = count
        return {
            "accuracy": mean(accuracies),
            "deviation": stdev(accuracies) if len(accuracies) > 1 else None,
            "recall": {truth: row.get(truth, 0) / sum(row.values()) for truth, row in confusion.items()},
            "confusion": confusion,
            "splits": self.splits,
        }


def evaluate_splits(
    examples: Examples, options: Options, *, share: float = 0.5, per_class: int | None = None, count: int = 1
) -> Evaluation:
    """Fit on part of each class and test on the rest. Every choice is made within the training part."""
    if not 0 < share < 1:
        raise InputError(f"--train must be a share between 0 and 1, such as 0.5, not {share:g}.")
    _, targets = class_numbers(examples.labels)
    evaluation = Evaluation()
    for seed in range(options.seed, options.seed + count):
        train, test = map(examples.select, samples.split(targets, seed, share, per_class))
        if not test.labels:
            raise InputError("Each class has only one example, which leaves none to test. Add more.")
        classifier = fit(train.images, train.labels, replace(options, seed=seed)).classifier
        evaluation.add(classifier, test, len(train.labels))
    return evaluation


def evaluate_fitted(examples: Examples, classifier: Classifier) -> Evaluation:
    if not set(examples.labels) & set(classifier.classes):
        known = ", ".join(classifier.classes)[:200]
        raise InputError(f"No example is of a class that the classifier knows ({known}). Check the labels.")
    if new := sorted(set(examples.labels) - set(classifier.classes)):
        say(f"The classifier does not know {', '.join(new)[:200]}. Only {UNKNOWN!r} is right for those.")
    evaluation = Evaluation()
    evaluation.add(classifier, examples)
    return evaluation


def fit_summary(fitted: Fitted) -> dict[str, Any]:
    classifier = fitted.classifier
    return {
        "classes": classifier.classes,
        "features": str(classifier.features),
        "method": str(classifier.setting),
        "accuracy": fitted.methods[0].accuracy if fitted.methods else None,
        "features_tried": {name: trial.accuracy for name, trial in fitted.features.items()},
        "methods_tried": {str(trial.setting): trial.accuracy for trial in fitted.methods},
    }


def render_fit(summary: dict[str, Any]) -> str:
    parts = [
        layout([[heading, "held out"], *([name, f"{accuracy:.1%}"] for name, accuracy in tried.items())])
        for heading, tried in (("features", summary["features_tried"]), ("method", summary["methods_tried"]))
        if tried
    ]
    chosen = f"Chose {summary['method']} on {summary['features']}, for {len(summary['classes'])} classes."
    return "\n\n".join([*parts, chosen])


def render_evaluation(summary: dict[str, Any]) -> str:
    rows = [["class", "tested", "right", "most often taken for"]]
    for truth, answers in summary["confusion"].items():
        wrong = sorted((answer for answer in answers if answer != truth), key=answers.get)
        rows.append(
            [truth, str(sum(answers.values())), f"{summary['recall'][truth]:.1%}", *(wrong[-1:] or "-")]
        )
    lines = [
        f"{split['accuracy']:.1%} of {split['test']} by {split['method']} on {split['features']}"
        + (f", fitted on {split['train']} others" if split["train"] else "")
        + ("" if split["converged"] else " (not converged)")
        for split in summary["splits"]
    ]
    spread = "" if summary["deviation"] is None else f" (standard deviation {100 * summary['deviation']:.1f})"
    return "\n".join([layout(rows), "", *lines, f"Accuracy: {summary['accuracy']:.1%}{spread}"])
