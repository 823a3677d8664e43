"""The results as Markdown beside the published figures, as JSON, and as the paper's picture grids."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from flcs_model.tables.methods import BASELINES, UNREFINED, Budget
from flcs_shared.codec.tiles import TILE
from flcs_shared.images.resize import Rgb

# The paper's figures, by method and rate: quality for each kind of image, and seconds for each device.
PUBLISHED: dict[str, Any] = json.loads(Path(__file__).with_name("published.json").read_text())

_QUOTED = "NLR-CS"
_TABLES = (  # title, methods, and the rate of the paper's picture
    ("The image loss", ("FLCS", "FLCS-L2"), 0.1),
    ("The measurement matrix", ("FLCS", "FLCS-G"), 0.1),
    ("Other methods", ("FLCS", UNREFINED, *BASELINES), 0.05),
)
_ZOOM, _GAP, _MARGIN = 2, 2, 110


@dataclass(frozen=True)
class Cell:
    psnr: float
    ssim: float
    seconds: float  # an image: CPU time, or on CUDA the time that passed
    cuda: int
    shown: Rgb


Cells = dict[tuple[str, str, float], Cell]  # by test set, method and rate


@dataclass(frozen=True)
class Study:
    budget: Budget
    training_images: int
    sets: dict[str, tuple[int, Rgb]]  # how many images, and the originals of those shown
    cells: Cells
    published: str  # "plants" or "faces"


def write(out: Path, study: Study) -> str:
    parts, rates = [_method(study)], study.budget.rates
    for number, (title, methods, pictured) in enumerate(_TABLES, 1):
        parts += [f"## Table {number}: {title.lower()}", _quality(study, methods)]
        rate = rates[int(np.abs(np.subtract(rates, pictured)).argmin())]
        for index, (name, (_, originals)) in enumerate(study.sets.items(), 1):
            rows = {"Original": originals} | {m: study.cells[name, m, rate].shown for m in methods}
            _grid(rows).save(out / (file := f"table{number}-set{index}.png"))
            parts.append(f"![Test set {index} at rate {rate:g}]({file})")
    parts += ["## Table 4: seconds an image", _speed(study)]
    rows_of_json = [
        {"set": name, "method": method, "rate": rate} | {k: v for k, v in vars(cell).items() if k != "shown"}
        for (name, method, rate), cell in study.cells.items()
    ]
    (out / "results.json").write_text(json.dumps({**asdict(study.budget), "results": rows_of_json}, indent=1))
    text = "\n\n".join(parts) + "\n"
    (out / "tables.md").write_text(text, "utf-8", "replace")
    return text


def _method(study: Study) -> str:
    budget = study.budget
    steps = ", ".join(f"{budget.steps_at(rate):,} at {rate:g}" for rate in budget.rates)
    shared = " The lower rates keep the first rate's Rebuilder." * (budget.share and len(budget.rates) > 1)
    sets = [f"{n}. {name}: {count} images" for n, (name, (count, _)) in enumerate(study.sets.items(), 1)]
    return (
        f"Trained on {study.training_images:,} images at width {budget.width}. Steps: {steps}.{shared}\n"
        "Cells are PSNR in dB / SSIM, and columns are sampling rates. The test sets:\n\n" + "\n".join(sets)
    )


def _quality(study: Study, methods: Sequence[str]) -> str:
    rows, rates = [], study.budget.rates
    for index, name in enumerate(study.sets, 1):
        for method in methods:
            cells = (study.cells[name, method, rate] for rate in rates)
            rows.append([f"Set {index}", method, *(f"{cell.psnr:.2f} / {cell.ssim:.3f}" for cell in cells)])
    for method in [*methods, *[_QUOTED] * ("CSGM" in methods)]:
        if figures := PUBLISHED[study.published].get(method):
            pairs = (figures.get(f"{rate:g}") for rate in rates)
            texts = ("{:.2f} / {:.3f}".format(*pair) if pair else "" for pair in pairs)
            rows.append([f"Quoted, {study.published}", method, *texts])
    return _markdown(["Images", "Method", *(f"{rate:g}" for rate in rates)], rows)


def _speed(study: Study) -> str:
    rows, rates = [], study.budget.rates
    for method in ("FLCS", *BASELINES):
        cells = [[study.cells[name, method, rate] for name in study.sets] for rate in rates]
        seconds = (f"{np.mean([cell.seconds for cell in alike]):.2g}" for alike in cells)
        rows.append(["CUDA" if cells[0][0].cuda else "CPU time", method, *seconds])
    for device in ("CPU", "GPU"):
        for method, figures in PUBLISHED[device].items():
            quoted = (figures.get(f"{rate:g}") for rate in rates)
            rows.append([f"Quoted, {device}", method, *(f"{value:.2f}" if value else "" for value in quoted)])
    return _markdown(["Measured on", "Method", *(f"{rate:g}" for rate in rates)], rows)


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _grid(rows: dict[str, Rgb]) -> Image.Image:
    pitch = TILE * _ZOOM + _GAP
    sheet = Image.new("RGB", (_MARGIN + pitch * len(rows["Original"]), pitch * len(rows)), "white")
    for down, (label, pictures) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((4, down * pitch + pitch // 2), label, "black", anchor="lm")
        for across, picture in enumerate(pictures):
            zoomed = Image.fromarray(picture.repeat(_ZOOM, 0).repeat(_ZOOM, 1))
            sheet.paste(zoomed, (_MARGIN + across * pitch, down * pitch))
    return sheet
