"""A benchmark's measurements, and the JSON that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flcs_shared.errors import InputError

FORMAT = 1


@dataclass(frozen=True)
class Point:
    """One codec at one setting. Every figure is a mean over the frames."""

    setting: int
    bytes: float
    psnr: float
    luma_psnr: float
    plant_psnr: float | None  # None when no frame shows a plant
    ssim: float
    gcc_error: float
    cover_error: float  # in percentage points
    encode_ms: float
    decode_ms: float


@dataclass
class Results:
    frames: int
    width: int
    height: int
    fingerprint: str  # of the frames' pixels
    model: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    reused: list[str] = field(default_factory=list)  # codecs whose points, and so times, are an earlier run's
    curves: dict[str, list[Point]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def load_results(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer flcs. Upgrade, or measure the peers again.")
        curves = {name: [_point(row) for row in rows] for name, rows in data["curves"].items()}
        shape = (int(data[key]) for key in ("frames", "width", "height"))
        frames, width, height = shape
        return Results(
            frames, width, height, data["fingerprint"], data["model"], data["versions"], [], curves
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not the JSON of a benchmark ({error!r}). Give an earlier run's results.json."
        ) from None


def _point(row: dict[str, Any]) -> Point:
    numbers: dict[str, Any] = {
        key: None if key == "plant_psnr" and value is None else float(value) for key, value in row.items()
    }
    return Point(**{**numbers, "setting": int(row["setting"])})
