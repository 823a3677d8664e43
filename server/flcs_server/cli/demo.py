"""flcs-server demo"""

import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from flcs_edge.cli.options import QualityOption, SizeOption
from flcs_server.cli.options import ModelOption, WebPortOption
from flcs_shared.errors import InputError
from flcs_shared.extras import require
from flcs_shared.terminal.console import say


def demo(
    source: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Your own time-lapse. Default: a synthetic tray.")
    ] = None,
    frames: Annotated[int, typer.Option(min=1, metavar="N", help="How many frames to send.")] = 16,
    size: SizeOption = None,
    quality: QualityOption = None,
    model: ModelOption = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The picture.")] = Path("flcs-demo.png"),
    dashboard: Annotated[
        bool | None,
        typer.Option(
            "--dashboard/--no-dashboard",
            help="Open the dashboard, and stay until Ctrl-C. Default: in a terminal.",
            show_default=False,
        ),
    ] = None,
    web_port: WebPortOption = None,
) -> None:
    """Run a broker, a server and a node here, compare with JPEG and AVIF, and open the dashboard."""
    require("server")
    from flcs_server.demo import loopback, report, scene
    from flcs_server.web.process import Dashboard, Web
    from flcs_shared.codec.encoder import check_size
    from flcs_shared.images.files import write_png
    from flcs_shared.images.resize import parse_size

    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise InputError(
            f"Cannot write the picture to {out}. Give --out a .png file in a folder that exists."
        )
    if dashboard is None:
        dashboard = web_port is not None or (sys.stdin.isatty() and sys.stdout.isatty())
    check_size(shape := parse_size(size))
    name, clip, times = scene.from_folder(source, frames, shape) if source else scene.drawn(frames, shape)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        loopback.loopback(model) as system,
        Dashboard(system.store.data, Web(port=web_port)) if dashboard else nullcontext() as served,
    ):
        say(f"Sending {len(clip)} frames ({name}) from a node process, over MQTT, to the server.")
        delivered = loopback.deliver(system, clip, times, quality)
        if served and not source:
            scene.outline_tray(system.store, loopback.NODE)
        say("The server has reconstructed them all. Encoding the same frames with AVIF and JPEG.")
        write_png(out, report.picture(clip, delivered, name))
        table = report.table(clip, delivered)
        height, width = clip[0].shape[:2]
        print(f"\n{len(delivered)} frames of {width}x{height} ({name}), every byte counted:\n\n{table}\n")
        if not source:
            print("A drawn scene is easier than a real one. Try your own with --source FOLDER.")
        print(f"Original beside reconstruction: {out.resolve()}")
        if served:
            loopback.stay(system, served)
        else:
            print("Add --dashboard to see these frames in the dashboard.")
