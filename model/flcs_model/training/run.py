"""One training run, of either preset."""

import time
from collections.abc import Sequence
from pathlib import Path

from flcs_model.field.model import FieldModel
from flcs_model.paper.model import PaperModel
from flcs_model.training.field import train_field
from flcs_model.training.footage import Footage, load_footage
from flcs_model.training.loop import Checkpoint, Loop, Result
from flcs_model.training.options import Options, Paper
from flcs_model.training.paper import plan_paper, train_paper

__all__ = ["Options", "Paper", "Result", "train"]


def train(
    source: Sequence[Path] | Footage, out: Path, options: Options, started: float | None = None
) -> Result:
    """Write the best model to `out` within `options.minutes` of `started`, a time.monotonic() reading."""
    options.check()
    files, started = Checkpoint(out), started or time.monotonic()

    def footage(seconds: float) -> Footage:
        return source if isinstance(source, Footage) else load_footage(source, options.size, seconds=seconds)

    if options.paper:
        paper = Loop(PaperModel, files, options, started)
        return train_paper(paper, plan_paper(paper, options), footage(paper.reading_seconds), options.device)
    field = Loop(FieldModel, files, options, started)
    return train_field(field, footage(field.reading_seconds), options)
