"""Reads a model of either preset from its file."""

from collections import defaultdict
from pathlib import Path

from flcs_model.field.model import FieldModel
from flcs_model.model import MAX_MODEL_BYTES, MODEL_VERSION, Model
from flcs_model.paper.model import PaperModel
from flcs_shared.codec.sampler import FieldSampler, PaperSampler, Sampler
from flcs_shared.errors import InputError, ModelError
from flcs_shared.storage import npz

STARTER = Path(__file__).with_name("starter.flcs")


def load_model(path: Path | None = None, device: str | None = None) -> Model:
    """The model in a .flcs file, or the starter."""
    path = path or STARTER
    data = npz.read_file(path, limit=MAX_MODEL_BYTES, what="model")
    try:
        return model_from_bytes(data, device)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def model_from_bytes(data: bytes, device: str | None = None) -> Model:
    arrays = npz.unpack(data, limit=MAX_MODEL_BYTES, what="model")
    if "model.version" not in arrays:
        raise ModelError("this is not a model; give the .flcs file that `flcs-server train` wrote")
    if arrays["model.version"].tolist() != MODEL_VERSION:
        raise ModelError("this model comes from a newer flcs; upgrade flcs")
    parts: dict[str, npz.Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        part, _, rest = name.partition(".")
        parts[part][rest] = array
    sampler = Sampler.from_arrays(parts["sampler"])
    try:
        if isinstance(sampler, PaperSampler):
            return PaperModel.from_parts(sampler, parts, device)
        assert isinstance(sampler, FieldSampler)
        return FieldModel.from_parts(sampler, parts, device)
    except (KeyError, TypeError, ValueError, RuntimeError, InputError) as error:
        raise ModelError(
            "the model's decoder is damaged or does not match its stated shape; train it again"
        ) from error
