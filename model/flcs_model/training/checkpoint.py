"""Where a run's results go: the best model so far, and beside it what an interrupted run resumes from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from flcs_model.load import model_from_bytes
from flcs_model.model import MAX_MODEL_BYTES, Model
from flcs_shared.errors import InputError, ModelError
from flcs_shared.storage import npz
from flcs_shared.storage.files import write_private, write_whole


@dataclass
class Progress:
    request: str  # the options that say where the run starts, which a resumed run must repeat
    first_sampler: str  # the id that the run started with
    train_sampler: bool
    done: float = 0  # the share of the run
    cpu_seconds: float = 0


class Checkpoint:
    def __init__(self, out: Path) -> None:
        if out.is_dir() or not out.parent.is_dir():
            raise InputError(
                f"Cannot write the model to {out}. Give `out` a file name in a folder that exists.", "out"
            )
        self.out = out
        self.path = out.with_name(f"{out.name}.resume")

    def save_best(self, model: Model) -> None:
        write_whole(self.out, model.to_bytes(), 0o644)

    def save(self, model: Model, progress: Progress) -> None:
        parts = {"model": model.to_bytes(), "progress": json.dumps(asdict(progress)).encode()}
        write_private(self.path, npz.pack({name: np.frombuffer(part, "u1") for name, part in parts.items()}))

    def load(self, device: str | None) -> tuple[Model, Progress]:
        try:
            data = npz.read_file(self.path, limit=MAX_MODEL_BYTES, what="checkpoint")
            arrays = npz.unpack(data, limit=MAX_MODEL_BYTES, what="checkpoint")
            progress = Progress(**json.loads(arrays["progress"].tobytes()))
            return model_from_bytes(arrays["model"].tobytes(), device), progress
        except (ModelError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.path} is damaged. Delete it to carry on from {self.out.name}."
            ) from error
