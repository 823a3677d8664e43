"""flcs-server demo"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_edge.cli.options import QualityOption, SizeOption
from flcs_shared.console import say
from flcs_shared.errors import InputError
from flcs_shared.extras import require


def demo(
    source: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Your own time-lapse. Default: a synthetic tray.")
    ] = None,
    frames: Annotated[int, typer.Option(min=1, metavar="N", help="How many frames to send.")] = 16,
    size: SizeOption = None,
    quality: QualityOption = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the starter.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The picture.")] = Path("flcs-demo.png"),
) -> None:
    """Run a broker, a server and a node here, and compare the result with JPEG and AVIF."""
    require("server")
    from flcs_edge.pack import check_size
    from flcs_server import synthetic
    from flcs_server.bench.clip import load_clip
    from flcs_server.demo import loopback, report
    from flcs_shared.images import parse_size, write_png

    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise InputError(
            f"Cannot write the picture to {out}. Give --out a .png file in a folder that exists."
        )
    check_size(shape := parse_size(size))
    clip = load_clip(source, shape, frames) if source else list(synthetic.frames(frames, shape or (640, 480)))
    scene = "your time-lapse" if source else "synthetic seedling tray"
    say(f"Sending {len(clip)} frames ({scene}) from a node process, over MQTT, to the server.")
    delivered = loopback.deliver(clip, model, quality)
    say("The server has reconstructed them all. Encoding the same frames with AVIF and JPEG.")
    write_png(out, report.picture(clip, delivered, scene))
    table = report.table(clip, delivered)
    height, width = clip[0].shape[:2]
    print(f"\n{len(delivered)} frames of {width}x{height} ({scene}), every byte counted:\n\n{table}\n")
    if not source:
        print("A drawn scene is easier than a real one. Try your own with --source FOLDER.")
    print(f"Original beside reconstruction: {out.resolve()}")
