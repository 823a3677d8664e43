"""Loads a sampler from its file. An .onnx file carries the whole .npz in its metadata."""

import base64
import os
from pathlib import Path
from typing import Any

import numpy as np

from flcs_shared.codec.layout import ROWS, Floats
from flcs_shared.codec.sampler import MAX_SAMPLER_BYTES, FieldSampler, PaperSampler, Sampler
from flcs_shared.codec.tiles import to_tiles
from flcs_shared.codec.transform import Picture
from flcs_shared.errors import ModelError
from flcs_shared.extras import require
from flcs_shared.storage import npz

STARTER = Path(__file__).parents[1] / "starter.npz"

METADATA_KEY = "flcs.sampler"
INPUT, OUTPUT = "pixels", "y"
TOLERANCE = 0.02  # between back ends, on measurements of up to about 4,000


def load_sampler(path: Path | None = None) -> Sampler:
    """The sampler in an .npz or .onnx file, or the starter."""
    path = path or STARTER
    data = npz.read_file(path, limit=3 * MAX_SAMPLER_BYTES, what="sampler")
    try:
        if path.suffix.lower() == ".onnx":
            return sampler_from_onnx(data)
        return Sampler.from_bytes(data)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


class OnnxFieldSampler(FieldSampler):
    session: Any

    def measure(self, picture: Picture) -> Floats:
        y: Floats = self.session.run([OUTPUT], {INPUT: np.ascontiguousarray(picture.pixels)})[0]
        return y.reshape(ROWS, -1)


class OnnxPaperSampler(PaperSampler):
    session: Any

    def measure(self, picture: Picture) -> Floats:
        y: Floats = self.session.run([OUTPUT], {INPUT: to_tiles(picture.pixels)})[0]
        return y


def sampler_from_onnx(data: bytes) -> Sampler:
    require("onnx")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    probe = Picture(np.arange(32 * 48 * 3).astype(np.uint8).reshape(32, 48, 3))
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        plain = Sampler.from_bytes(
            base64.b64decode(session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        )
        sampler = (OnnxFieldSampler if isinstance(plain, FieldSampler) else OnnxPaperSampler)(plain.arrays)
        sampler.session = session
        agrees = np.abs(sampler.measure(probe) - plain.measure(probe)).max() <= TOLERANCE
    except ModelError:
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ModelError("not an flcs sampler, or a damaged one; make it again with flcs-export") from error
    if not agrees:
        raise ModelError("its graph does not compute its sampler's Phi; make it again with flcs-export")
    return sampler
