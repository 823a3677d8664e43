"""Rate-distortion plots."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from flcs_server.bench.codec import FLCS, NAMES, STILLS
from flcs_server.bench.compare import PSNR_RANGE
from flcs_server.bench.results import Results

_PANELS = {
    "psnr": "PSNR (dB)",
    "luma_psnr": "Luma PSNR (dB)",
    "plant_psnr": "PSNR on plant pixels (dB)",
    "ssim": "SSIM",
    "gcc_error": "GCC error",
    "cover_error": "Canopy-cover error (points)",
}


def save_curves(results: Results, path: Path) -> None:
    figure = Figure(figsize=(14, 8), layout="constrained")
    figure.suptitle(f"{results.frames} frames of {results.width}x{results.height}")
    for place, (field, label) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(2, 3, place, xscale="log", xlabel="Bytes a frame", ylabel=label)
        for name, curve in results.curves.items():
            axes.plot(
                [point.bytes for point in curve],
                [getattr(point, field) for point in curve],
                "o--" if name in STILLS else "o-",
                color="black" if name == FLCS else f"C{NAMES.index(name) - 1}",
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
