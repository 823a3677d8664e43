"""`flcs-server evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import JsonOption, ModelOption
from flcs_shared.extras import require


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
    from flcs_model.model import load_model
    from flcs_shared.images import list_images, parse_size, read_frames

    images = read_frames(list_images(folder), parse_size(size), "Evaluating")
    loaded = load_model(model)
    result = evaluate(loaded, images, loaded.rate if rate is None else rate, refine)
    text = (
        f"{result.images} images at rate {result.rate:.4f}: PSNR {result.psnr:.2f} dB, SSIM {result.ssim:.4f}"
    )
    print(json.dumps(asdict(result)) if as_json else text)
