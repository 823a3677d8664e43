"""Where a run's results go: the best model so far, and beside it what an interrupted run resumes from."""

from pathlib import Path

import numpy as np

from flcs_model.model import MAX_MODEL_BYTES, Model
from flcs_shared import archive
from flcs_shared.errors import ModelError
from flcs_shared.files import write_private


class Checkpoint:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.path = out.with_name(f"{out.name}.resume")

    def save_best(self, model: Model) -> None:
        write_private(self.out, model.to_bytes())
        self.out.chmod(0o644)

    def save(self, model: Model, done: float, *, scratch: bool, new_sampler: bool) -> None:
        arrays = {
            "model": np.frombuffer(model.to_bytes(), np.uint8),
            "run": np.array([done, scratch, new_sampler]),
        }
        write_private(self.path, archive.pack(arrays))

    def load(self, device: str | None) -> tuple[Model, float, bool, bool]:
        """The latest weights, the share of the run that is done, and `save`'s two flags."""
        what = "training checkpoint"
        try:
            data = archive.read_file(self.path, limit=MAX_MODEL_BYTES, what=what)
            arrays = archive.unpack(data, limit=MAX_MODEL_BYTES, what=what)
            done, scratch, new_sampler = arrays["run"].tolist()
            return Model.from_bytes(arrays["model"].tobytes(), device), done, bool(scratch), bool(new_sampler)
        except (ModelError, KeyError, ValueError) as error:
            raise ModelError(
                f"{self.path} is damaged. Delete it to carry on from {self.out.name}."
            ) from error
