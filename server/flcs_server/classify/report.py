"""What `fit` and `evaluate` print."""

from typing import Any

from flcs_model.classify.fit import Fitted
from flcs_server.columns import layout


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
