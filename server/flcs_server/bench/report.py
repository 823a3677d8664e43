"""A benchmark's results as text, as rate-distortion plots, and as the JSON that keeps them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from flcs_server.bench.codec import FIRST_PASS, FLCS, NAMES, OURS, STILLS
from flcs_server.bench.compare import (
    PLANT_PEER,
    PSNR_RANGE,
    Comparison,
    Point,
    Ratio,
    Results,
    at_psnr,
    compare,
)
from flcs_shared.errors import InputError
from flcs_shared.terminal.text import layout

FORMAT = 1
REFERENCE_DB = sum(PSNR_RANGE) / 2
_RANGE = "{:.0f}-{:.0f} dB".format(*PSNR_RANGE)
_COLUMNS = {  # field of Point: heading, format
    "setting": ("setting", ".0f"),
    "bytes": ("B/frame", ",.0f"),
    "psnr": ("PSNR", ".2f"),
    "luma_psnr": ("luma", ".2f"),
    "plant_psnr": ("plant", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "gcc_error": ("GCC err", ".5f"),
    "cover_error": ("cover err", ".2f"),
    "encode_ms": ("enc ms", ".1f"),
    "decode_ms": ("dec ms", ".1f"),
}

_PANELS = {
    "psnr": "PSNR (dB)",
    "luma_psnr": "Luma PSNR (dB)",
    "plant_psnr": "PSNR on plant pixels (dB)",
    "ssim": "SSIM",
    "gcc_error": "GCC error",
    "cover_error": "Canopy-cover error (points)",
}


def render(results: Results) -> str:
    model = f", model {results.model}" if results.model else ""
    points = [[name, *_cells(point)] for name, curve in results.curves.items() for point in curve]
    parts = [
        f"{results.frames} frames of {results.width}x{results.height}{model}",
        layout([["codec", *(heading for heading, _ in _COLUMNS.values())], *points]),
        "PSNRs are in dB, cover error in percentage points, and times in CPU milliseconds a frame.",
        _summary(results, compare(results)),
    ]
    if results.reused:
        parts.insert(3, f"From an earlier run, times included: {', '.join(results.reused)}.")
    return "\n\n".join(parts)


def _cells(point: Point) -> list[str]:
    return [_number(getattr(point, figure), spec) for figure, (_, spec) in _COLUMNS.items()]


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _summary(results: Results, comparison: Comparison | None) -> str:
    rows = [["codec", f"B/frame at {REFERENCE_DB:.0f} dB", "enc ms"]]
    for name, curve in results.curves.items():
        size, milliseconds = (at_psnr(curve, REFERENCE_DB, figure) for figure in ("bytes", "encode_ms"))
        rows.append([name, _number(size, ",.0f"), _number(milliseconds, ".1f")])
    if not comparison or not comparison.ratios:
        return layout(rows)
    first = compare(results, FIRST_PASS)
    for name, found in zip(OURS, filter(None, (comparison, first)), strict=False):
        rows[0] += [f"bytes over {name}'s", "compared over"]
        for row in rows[1:]:
            row += ["", ""] if row[0] in OURS else _ratio_cells(found.ratios[row[0]])
    lines = [layout(rows), "", "Above 1.00x, flcs is smaller at equal PSNR."]
    if first:
        lines.append(f"{FLCS} is the second pass, and {FIRST_PASS} the first, from the same packets.")
    if comparison.best_video:
        lines.append(f"The best video codec here is {comparison.best_video}.")
    if equal := comparison.x265_at_equal_bytes:
        lines.append(
            f"At equal bytes ({equal.low_bytes:,.0f}-{equal.high_bytes:,.0f} a frame), flcs minus "
            f"{PLANT_PEER}: plant PSNR {_number(equal.plant_psnr, '+.2f')} dB, SSIM {equal.ssim:+.4f}."
        )
    return "\n".join(lines)


def _ratio_cells(found: Ratio | None) -> list[str]:
    if found is None:
        return ["-", "no shared range"]
    remark = {"full": "", "partial": f" (only part of {_RANGE})", "outside": f" (outside {_RANGE})"}
    return [f"{found.ratio:.2f}x", f"{found.low:.1f}-{found.high:.1f} dB{remark[found.overlap]}"]


def save_curves(results: Results, path: Path) -> None:
    figure = Figure(figsize=(14, 8), layout="constrained")
    figure.suptitle(f"{results.frames} frames of {results.width}x{results.height}")
    for place, (field, label) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(2, 3, place, xscale="log", xlabel="Bytes a frame", ylabel=label)
        for name, curve in results.curves.items():
            axes.plot(
                [point.bytes for point in curve],
                [getattr(point, field) for point in curve],
                "o--" if name in (*STILLS, FIRST_PASS) else "o-",
                color="black" if name in OURS else f"C{NAMES.index(name) - 1}",
                linewidth=2.5 if name == FLCS else 1.3,
                markersize=4,
                label=name,
            )
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        if field == "psnr":
            axes.axhspan(*PSNR_RANGE, color="grey", alpha=0.1)
            figure.legend(loc="outside lower center", ncols=len(results.curves))
    figure.savefig(path, dpi=100)


def to_json(results: Results) -> str:
    comparisons = {"comparison": compare(results), "first_pass_comparison": compare(results, FIRST_PASS)}
    return json.dumps({"format": FORMAT, **asdict(results), **comparisons}, indent=1, default=asdict)


def load_results(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer flcs. Upgrade, or measure the peers again.")
        curves = {name: [_point(row) for row in rows] for name, rows in data["curves"].items()}
        frames, width, height = (int(data[key]) for key in ("frames", "width", "height"))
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
