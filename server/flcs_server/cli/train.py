"""The commands that train and score models: train, evaluate and tables."""

import json
import time
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flcs_server.cli.options import DataOption, JsonOption, ModelOption, open_model, open_store
from flcs_shared.errors import InputError
from flcs_shared.extras import require
from flcs_shared.terminal.console import INTERRUPTED, say

if TYPE_CHECKING:
    from flcs_model.model import Model
    from flcs_model.training.footage import Footage


RATES = (0.1, 0.07, 0.05, 0.02, 0.01)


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
    second_pass: Annotated[
        bool,
        typer.Option("--second-pass", help="Train only the second pass's large network. It wants a GPU."),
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
    from flcs_shared.images.resize import parse_size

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
        second_pass=second_pass,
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
    from flcs_server.rollout.footage import audit_footage, model_in_use

    with open_store(data) as store:
        return audit_footage(store, nodes), model_in_use(store, nodes)


def evaluate(
    folder: Annotated[Path, typer.Argument(help="Images, each measured alone.")],
    rate: Annotated[
        float | None,
        typer.Option(help="Measurements for each value of an image. Default: 0.1, or a paper model's own."),
    ] = None,
    model: ModelOption = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Default: 640 wide.")] = None,
    refine: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Default: paper, 100; field projects instead.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """PSNR and SSIM from unquantised measurements. For bytes on the wire, use `benchmark`."""
    require("server", "torch", "cv2")
    from flcs_model.evaluate import evaluate
    from flcs_shared.images.files import list_images, read_frames
    from flcs_shared.images.resize import parse_size

    images = read_frames(list_images(folder), parse_size(size), "Evaluating")
    loaded = open_model(model)
    result = evaluate(loaded, images, loaded.rate if rate is None else rate, refine)
    text = (
        f"{result.images} images at rate {result.rate:.4f}: PSNR {result.psnr:.2f} dB, SSIM {result.ssim:.4f}"
    )
    print(json.dumps(asdict(result)) if as_json else text)


class Published(StrEnum):
    PLANTS = "plants"
    FACES = "faces"


def tables(
    folder: Annotated[Path, typer.Argument(help="Images to train on. Some are held out to test on.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the tables, pictures and models.")],
    test: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="More images to test on. Repeatable.")
    ] = None,
    images: Annotated[int, typer.Option(min=1, help="In each test set. The paper has 1000.")] = 32,
    width: Annotated[int, typer.Option(help="Channels at 4x4. The paper has 512.")] = 64,
    steps: Annotated[int, typer.Option(min=1, help="Batches that each model trains for.")] = 2000,
    share: Annotated[
        bool,
        typer.Option(help="Lower rates keep the highest rate's Rebuilder, and take a quarter of the steps."),
    ] = True,
    rate: Annotated[list[float] | None, typer.Option(help="Repeatable. Default: the paper's five.")] = None,
    published: Annotated[Published, typer.Option(help="The paper's figures to quote.")] = Published.PLANTS,
) -> None:
    """Make the FLCS paper's Tables 1 to 4 from your images. Run it again after Ctrl-C to resume."""
    require("bench", "torch", "cv2", "skimage", "pywt")
    from flcs_model.tables.methods import Budget
    from flcs_model.tables.run import make_tables

    budget = Budget(width, steps, share, tuple(sorted(set(rate or RATES), reverse=True)))
    try:
        print(make_tables(folder, test or [], out, budget, images, published), end="")
    except KeyboardInterrupt:
        say("Interrupted. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED) from None
    say(f"Wrote tables.md, results.json and the picture grids to {out}.")
