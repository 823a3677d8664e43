"""Writes a model's sampler as the file that a node runs."""

from pathlib import Path

from flcs_export.c_header import to_header
from flcs_model.load import load_model
from flcs_shared.codec.sampler import FieldSampler, Sampler
from flcs_shared.errors import InputError
from flcs_shared.extras import require
from flcs_shared.storage.files import write_whole


def export(model: Path | None, out: Path) -> Sampler:
    """The suffix of `out` chooses the format. With no `model`, the starter."""
    suffix = out.suffix.lower()
    if suffix not in (".npz", ".onnx", ".h"):
        raise InputError(f"Cannot tell the format from {out.name}. End `out` with .npz, .onnx or .h.", "out")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist. Make it, or choose another `out`.", "out")
    sampler = load_model(model, "cpu").sampler
    if suffix == ".onnx":
        require("server", "onnx")
        from flcs_export.onnx_graph import to_onnx

        data = to_onnx(sampler)
    elif suffix == ".h":
        if not isinstance(sampler, FieldSampler):
            raise InputError(
                "The paper preset's Phi takes megabytes, too many for a microcontroller. "
                "Export a model of the field preset, or end `out` with .npz or .onnx.",
                "out",
            )
        data = to_header(sampler)
    else:
        data = sampler.to_bytes()
    write_whole(out, data, 0o644)
    return sampler
