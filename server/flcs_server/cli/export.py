"""flcs-server export"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flcs_server.cli.options import DataOption, NodeArgument, OutFolderOption, SinceOption, UntilOption
from flcs_server.cli.traits import DailyOption
from flcs_server.store.folder import data_folder
from flcs_server.times import parse_span
from flcs_shared.errors import FlcsError
from flcs_shared.extras import require
from flcs_shared.terminal.console import progress, say
from flcs_shared.terminal.program import group

if TYPE_CHECKING:
    from collections.abc import Callable

    from flcs_server.exports.selection import Selection

export = group("Write traits as CSV, and frames for PhenoCam, for PlantCV or as a video.")

_Nights = Annotated[bool, typer.Option(help="Whether to take dark and infrared frames.")]


@export.command()
def csv(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", help="Default: all.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Default: standard output.")] = Path("-"),
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help='Only this one. "" is the whole frame.')
    ] = None,
    daily: DailyOption = False,
    since: SinceOption = None,
    until: UntilOption = None,
    data: DataOption = None,
) -> None:
    """Traits of each frame and region, with the software and model that made them."""
    require("server", "cv2")
    from flcs_server.exports import output
    from flcs_server.exports.selection import check_range
    from flcs_server.exports.table import trait_table
    from flcs_server.store import Store
    from flcs_server.worker.observer import catch_up

    span = parse_span(since, until)
    output.check(out)
    with Store(data_folder(data)) as store:
        nodes = nodes or store.nodes.names()
        check_range(store, nodes, span)
        table = trait_table(store, nodes, span, region=region, daily=daily, show_progress=True)
        for node in nodes:
            catch_up(store, node)
        output.write(out, table.csv())


def _stills(layout: str) -> Callable[..., None]:
    def command(
        node: NodeArgument,
        out: OutFolderOption,
        nights: _Nights = True,
        since: SinceOption = None,
        until: UntilOption = None,
        data: DataOption = None,
    ) -> None:
        require("server", "cv2")
        from flcs_server.crop import sites
        from flcs_server.exports import stills
        from flcs_server.exports.selection import Selection
        from flcs_server.store import Store
        from flcs_shared.storage.files import filling

        with Store(data_folder(data)) as store:
            frames = Selection(store, node, parse_span(since, until), nights=nights)
            with filling(out):
                files = stills.files(
                    progress(frames, "Writing"), sites.get(store, node), stills.Layout(layout)
                )
                stills.write_folder(out, files)
        _report(frames, out)

    return command


export.command("phenocam", help="JPEG files in PhenoCam's folders, in local standard time.")(
    _stills("phenocam")
)
export.command("plantcv", help="PNG files called NODE_TIME, as PlantCV splits them.")(_stills("plantcv"))


@export.command()
def mp4(
    node: NodeArgument,
    out: Annotated[Path, typer.Option(metavar="FILE")],
    fps: Annotated[int, typer.Option(min=1, max=120, metavar="N", help="Frames a second.")] = 24,
    nights: _Nights = False,
    since: SinceOption = None,
    until: UntilOption = None,
    data: DataOption = None,
) -> None:
    """A time-lapse video."""
    require("server", "cv2", "av")
    from flcs_server.exports.selection import Selection
    from flcs_server.exports.video import write_mp4
    from flcs_server.store import Store

    with Store(data_folder(data)) as store:
        frames = Selection(store, node, parse_span(since, until), nights=nights)
        write_mp4(out, progress(frames, "Encoding"), fps)
    _report(frames, out)


def _report(frames: Selection, out: Path) -> None:
    say(f"Wrote {frames.given} frames to {out}.")
    if frames.failed:
        raise FlcsError(
            f"{frames.failed} frames could not be decoded. `flcs-server status` and `verify` say why."
        )
