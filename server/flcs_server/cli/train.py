"""`flcs-server train`."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from flcs_shared.console import INTERRUPTED, say
from flcs_shared.extras import require


class Preset(StrEnum):
    FIELD = "field"


def train(
    folders: Annotated[list[Path], typer.Argument(metavar="FOLDER...", help="A time-lapse for each camera.")],
    out: Annotated[Path, typer.Option(metavar="M.flcs", help="Where the best model goes.")],
    preset: Annotated[Preset, typer.Option(help="The kind of model.")] = Preset.FIELD,
    minutes: Annotated[float, typer.Option(help="Stop within this time.")] = 10,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The nodes' frame size [default: 640 wide].")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Also train for `evaluate` at this rate.")] = None,
    start: Annotated[
        Path | None,
        typer.Option("--from", metavar="M.flcs", help="The model to improve [default: the starter]."),
    ] = None,
    scratch: Annotated[
        bool, typer.Option("--scratch", help="Start from nothing, and learn Phi too.")
    ] = False,
    keep_sampler: Annotated[
        bool, typer.Option("--keep-sampler", help="Train only the decoder, so that nodes need no new file.")
    ] = False,
    backdrop: Annotated[
        bool, typer.Option(help="Keep a picture of the scene in the model, to restore faint texture.")
    ] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Seeds the order of clips.")] = 0,
) -> None:
    """Fit a model to your own frames. Run it again after Ctrl-C to resume."""
    started = time.monotonic()
    require("server", "torch", "cv2")
    from flcs_model.training import run
    from flcs_shared.images import parse_size

    options = run.Options(minutes, parse_size(size), start, scratch, keep_sampler, backdrop, rate, seed)
    result = run.train(folders, out, options, started)
    print(
        f"Wrote {out}. On the frames kept back: {result.bytes[1]:,.0f} B a frame at {result.psnr[1]:.2f} dB "
        f"(at the start, {result.bytes[0]:,.0f} B at {result.psnr[0]:.2f} dB)."
    )
    if result.interrupted:
        say("Interrupted. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED)
    if result.new_sampler:
        print(f"It has a new sampler. Make the nodes' file with: flcs-export {out} --out node.npz")
