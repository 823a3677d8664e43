"""The results as text."""

from flcs_server.bench.codec import FLCS
from flcs_server.bench.compare import PLANT_PEER, PSNR_RANGE, Comparison, Ratio, at_psnr, compare
from flcs_server.bench.results import Point, Results
from flcs_shared.terminal.text import layout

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
    rows[0] += ["bytes over flcs's", "compared over"]
    for row in rows[1:]:
        row += ["", ""] if row[0] == FLCS else _ratio_cells(comparison.ratios[row[0]])
    lines = [layout(rows), "", "Above 1.00x, flcs is smaller at equal PSNR."]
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
