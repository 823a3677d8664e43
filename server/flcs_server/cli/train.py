"""`flcs-server train`."""

import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flcs_server.cli.options import DataOption
from flcs_server.places import data_folder
from flcs_shared.console import INTERRUPTED, say
from flcs_shared.errors import InputError
from flcs_shared.extras import require

if TYPE_CHECKING:
    from flcs_model.model import Model
    from flcs_model.training.footage import Footage


class Preset(StrEnum):
    FIELD = "field"
    PAPER = "paper"


class Phi(StrEnum):
    LEARNED = "learned"
    GAUSSIAN = "gaussian"


class Part(StrEnum):
    SAMPLER = "sampler"
    SOLVER = "solver"
    REBUILDER = "rebuilder"


def train(
    out: Annotated[Path, typer.Option(metavar="M.flcs", help="Where the best model goes.")],
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER...]", help="A time-lapse for each camera, or photos."),
    ] = None,
    preset: Annotated[Preset, typer.Option(help="The kind of model.")] = Preset.FIELD,
    minutes: Annotated[float, typer.Option(help="Stop within this time.")] = 10,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The nodes' frame size. Default: 640 wide.")
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(help="field: also train for `evaluate` at this rate. paper: m / n. Default: 0.1."),
    ] = None,
    start: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="M.flcs",
            help="The model to improve. Default: the starter, or the audited nodes' own.",
        ),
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
    audits: Annotated[
        bool, typer.Option("--audits", help="Train on the audit images that nodes have sent.")
    ] = False,
    data: DataOption = None,
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this node's audits. Repeatable.")
    ] = None,
    width: Annotated[
        int | None, typer.Option(help="paper: channels at 4x4. Try 64 on a CPU. Default: 512.")
    ] = None,
    norm: Annotated[int | None, typer.Option(help="paper: p of the image loss, 1 or 2. Default: 1.")] = None,
    phi: Annotated[Phi | None, typer.Option(help="paper: the measurement matrix. Default: learned.")] = None,
    freeze: Annotated[
        list[Part] | None, typer.Option(help="paper: keep this part of --from. Repeatable.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="paper: train for this many batches, not --minutes.")
    ] = None,
) -> None:
    """Fit a model to your own frames. Run it again after Ctrl-C to resume."""
    started = time.monotonic()
    audits = audits or bool(data or node)
    if audits == bool(folders):
        raise InputError("Give folders of images to train on, or --audits for the nodes' own, but not both.")
    if audits and size:
        raise InputError("Audit images keep their own size. Leave out --size.")
    if preset is Preset.FIELD and (freeze or {width, norm, phi, steps} != {None}):
        raise InputError("--width, --norm, --phi, --freeze and --steps go with --preset paper.")
    require("server", "torch", "cv2")
    from flcs_model.training import run
    from flcs_shared.images import parse_size

    gaussian = None if phi is None else phi is Phi.GAUSSIAN
    frozen = frozenset(part.value for part in freeze or ())
    paper = run.Paper(width, norm, gaussian, frozen, steps) if preset is Preset.PAPER else None
    source, in_use = (folders, None) if folders else _audits(data, node or [])
    options = run.Options(
        minutes,
        parse_size(size),
        start,
        scratch,
        keep_sampler,
        backdrop,
        rate,
        seed,
        paper=paper,
        in_use=in_use,
    )
    result = run.train(source, out, options, started)
    print(f"Wrote {out}. On the frames kept back: {result.summary[1]} (at the start, {result.summary[0]}).")
    if result.interrupted:
        say("Interrupted. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED)
    if audits:
        nodes = " ".join(f"--node {name}" for name in node or ["NAME"])
        print(f"Check it and send it to nodes with: flcs-server rollout {out} {nodes}")
    elif result.new_sampler:
        print(f"It has a new sampler. Make the nodes' file with: flcs-export {out} --out node.npz")


def _audits(data: Path | None, nodes: list[str]) -> "tuple[Footage, Model | None]":
    from flcs_server.store import Store
    from flcs_server.upkeep.footage import audit_footage, model_in_use

    with Store(data_folder(data)) as store:
        return audit_footage(store, nodes), model_in_use(store, nodes)
