"""What the demo ends with: a table and a picture beside JPEG and AVIF."""

from collections.abc import Sequence
from statistics import fmean

from flcs_model.metrics import psnr
from flcs_server.bench.codec import size_of
from flcs_server.bench.compare import at_psnr
from flcs_server.bench.contact_sheet import caption, contact_sheet, nearest_in_bytes
from flcs_server.bench.stills import AVIF, JPEG
from flcs_server.bench.sweep import Sweep
from flcs_server.demo.loopback import Delivered
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal.text import layout


def table(frames: Sequence[Rgb], delivered: Sequence[Delivered]) -> str:
    """Each peer's bytes at flcs's PSNR, read between two of its settings, or as near as it gets."""
    ours = fmean(frame.bytes for frame in delivered)
    quality = fmean(psnr(frame, got.rgb) for frame, got in zip(frames, delivered, strict=True))
    rows = [["codec", "bytes a frame", "PSNR", "size"], ["flcs", f"{ours:,.0f}", f"{quality:.1f} dB", "1.0x"]]
    for codec in (AVIF, JPEG):
        sweep = Sweep(codec, frames)
        sweep.bracket(quality)
        nearest = min(sweep.points, key=lambda point: abs(point.psnr - quality))
        between = at_psnr(sweep.points, quality, "bytes")
        size, reached = (between, quality) if between else (nearest.bytes, nearest.psnr)
        rows.append([codec.name.upper(), f"{size:,.0f}", f"{reached:.1f} dB", f"{size / ours:.1f}x"])
    return layout(rows)


def picture(frames: Sequence[Rgb], delivered: Sequence[Delivered], scene: str) -> Rgb:
    """The last frame, its reconstruction, and the peers as near as they get to flcs's mean bytes."""
    original, ours = frames[-1], fmean(frame.bytes for frame in delivered)
    rgb = delivered[-1].rgb
    panels = [(f"Original ({scene})", original), (caption("flcs", ours, original, rgb), rgb)]
    for codec in (AVIF, JPEG):
        encoded = nearest_in_bytes(codec, [original], ours)
        (rgb,) = codec.decode(encoded.packets, size_of(original))
        panels.append((caption(codec.name.upper(), encoded.size, original, rgb), rgb))
    return contact_sheet(panels, columns=2)
