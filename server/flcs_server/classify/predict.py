"""Labels for a folder of images or of packets, as a table."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from flcs_model.classify.classifier import Classifier, Prediction
from flcs_model.classify.features import MeasurementFeatures
from flcs_model.classify.graphs import time_edges
from flcs_model.classify.samples import Matrix
from flcs_server.classify.examples import read_unlabelled
from flcs_server.exports.table import Table
from flcs_server.offline.decode import Totals, read_measurements
from flcs_shared.errors import InputError
from flcs_shared.images.times import capture_times
from flcs_shared.terminal.console import say


class Labelled(NamedTuple):
    names: list[str]
    prediction: Prediction
    skipped: int


def label_images(
    classifier: Classifier, source: Path, *, sequence: bool = False, time_format: str | None = None
) -> Labelled:
    """With `sequence`, each folder is one view over time."""
    found = read_unlabelled(source)
    paths = [source / name for name in found.names]
    edges = _in_time(paths, time_format, dated=source.is_dir()) if sequence else None
    return Labelled(found.names, classifier.predict(found.images, edges), found.unreadable)


def label_packets(classifier: Classifier, source: Path, *, sequence: bool = False) -> Labelled:
    """From the frames' measurements alone. They are named as `flcs-server decode` names their images."""
    if not isinstance(features := classifier.features, MeasurementFeatures):
        raise InputError(
            f"This classifier sees images ({features}). "
            "Decode the packets first, or fit one with --features measurements."
        )
    totals = Totals()
    rows = {
        name: classifier.project(features.of_frame(frame)[None])[0]
        for name, frame in read_measurements(source, features.sampler, totals)
        if "concealed" not in name
    }
    if not rows:
        raise InputError(
            f"No frame in {source} can be unpacked. If the node has its own sampler, fit with --sampler."
        )
    edges = _in_time(list(map(Path, rows)), dated=True) if sequence else None
    return Labelled(list(rows), classifier.label(np.array(list(rows.values())), edges), totals.problems)


def _in_time(paths: list[Path], time_format: str | None = None, *, dated: bool) -> Matrix:
    """Edges within each folder: by the images' times if all have one, and else in the order given."""
    times = list(capture_times(paths, time_format).values()) if dated else []
    return time_edges(
        [path.parent for path in paths], times if len(times) == len(paths) else [0] * len(paths)
    )


def table(classifier: Classifier, labelled: Labelled, *, detail: bool = False) -> Table:
    """`detail` adds each class's chance and, for the methods that have them, its residual."""
    names, prediction, _ = labelled
    if not prediction.verdict.converged:
        say("The solver stopped at its limit of rounds, so close calls may be wrong. Try another --method.")
    blocks = {"chance": prediction.chances, "residual": prediction.verdict.residuals} if detail else {}
    shown = {kind: block for kind, block in blocks.items() if block is not None}
    numbers = np.column_stack([prediction.confidence, *shown.values()]).round(4).tolist()
    columns = [
        "file",
        "label",
        "confidence",
        *(f"{kind} {name}" for kind in shown for name in classifier.classes),
    ]
    rows = zip(names, prediction.labels, numbers, strict=True)
    return Table(columns, ((name, label, *values) for name, label, values in rows))
