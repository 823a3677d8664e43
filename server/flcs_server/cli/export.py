"""The commands that write frames and traits to files: export, frames and decode."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flcs_server.cli.options import (
    DailyOption,
    DataOption,
    NodeArgument,
    OutFolderOption,
    QuickOption,
    RefineOption,
    SinceOption,
    UntilOption,
    WorkersOption,
    open_model,
    open_store,
)
from flcs_server.times import Span, parse_span
from flcs_shared.errors import FlcsError
from flcs_shared.extras import require
from flcs_shared.terminal.console import progress, say
from flcs_shared.terminal.program import group

if TYPE_CHECKING:
    from flcs_server.exports.selection import LeftOut

_PLANTCV_CONFIG = '"filename_metadata": ["camera", "timestamp"],\n"timestampformat": "%Y%m%dT%H%M%SZ"'

export = group("Write traits as CSV, and frames for PhenoCam, for PlantCV or as a video.")

_Tell = Callable[[str], None]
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
    from flcs_server.exports.selection import LeftOut, check_range
    from flcs_server.exports.table import trait_table
    from flcs_server.worker.observer import catch_up

    span = parse_span(since, until)
    output.check(out)
    with open_store(data) as store:
        nodes = nodes or store.nodes.names()
        check_range(store, nodes, span)
        table = trait_table(store, nodes, span, region=region, daily=daily, show_progress=True)
        left_out = [LeftOut.of_traits(store, node, span) for node in nodes]
        for node in nodes:
            catch_up(store, node)
        output.write(out, table.csv())
    _say_left_out(*left_out)


def _stills(layout: str) -> Callable[..., None]:
    def command(
        node: NodeArgument,
        out: OutFolderOption,
        nights: _Nights = True,
        since: SinceOption = None,
        until: UntilOption = None,
        data: DataOption = None,
    ) -> None:
        _write_stills(data, node, out, parse_span(since, until), layout, nights)
        if layout == "plantcv":
            print(f"Put these in PlantCV's workflow config:\n{_PLANTCV_CONFIG}")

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

    with open_store(data) as store:
        frames = Selection(store, node, parse_span(since, until), nights=nights)
        write_mp4(out, progress(frames, "Encoding"), fps)
    _report(out, frames.given, frames.left_out)


def frames(
    node: NodeArgument,
    out: OutFolderOption,
    since: SinceOption = None,
    until: UntilOption = None,
    data: DataOption = None,
) -> None:
    """Write a node's frames as PNG files, making again any that are no longer kept."""
    _write_stills(data, node, out, parse_span(since, until), "frames", tell=print)


def decode(
    packets: Annotated[Path, typer.Argument(help="A folder of packets, as flcs-edge encode writes.")],
    out: OutFolderOption,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The model of the node's sampler. Default: the starter."),
    ] = None,
    refine: RefineOption = None,
    quick: QuickOption = False,
    workers: WorkersOption = None,
) -> None:
    """Turn packets into PNG frames, named in capture order.

    A packet that cannot be decoded is named and skipped, and the exit code is then 1.
    """
    require("server", "torch")
    from flcs_server.offline.decode import decode_folder

    chosen = open_model(model) if model else None
    totals = decode_folder(packets, out, chosen, refine=refine, quick=quick, workers=workers)
    lost = f" {totals.undecodable} more could not be decoded." if totals.undecodable else ""
    if totals.concealed:
        lost += f" {totals.concealed} of those written were lost on the link, and repeat the picture before."
    print(f"{totals.written} frames in {out}.{lost}")
    if totals.problems or not totals.written:
        raise typer.Exit(1)


def _write_stills(
    data: Path | None, node: str, out: Path, span: Span, layout: str, nights: bool = True, tell: _Tell = say
) -> None:
    with open_store(data, "cv2") as store:
        from flcs_server.exports import stills

        _report(out, *stills.export(store, node, out, span, stills.Layout(layout), nights), tell)


def _report(out: Path, written: int, left_out: "LeftOut", tell: _Tell = say) -> None:
    tell(f"Wrote {written} frames to {out}.")
    _say_left_out(left_out)


def _say_left_out(*left_out: "LeftOut") -> None:
    for some in filter(None, left_out):
        say(str(some))
    if failed := sum(some.failed for some in left_out):
        raise FlcsError(f"{failed} frames could not be decoded. `flcs-server status` and `verify` say why.")
