"""flcs-server plan"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import JsonOption, ModelOption
from flcs_shared.errors import InputError
from flcs_shared.extras import require


def plan(
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="A time-lapse from the camera, or one like it.")
    ] = None,
    link: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="wifi, cellular, lorawan or satellite. Repeatable. Default: all."),
    ] = None,
    frames_a_day: Annotated[
        float | None,
        typer.Option(metavar="N", help="Default: 48, but 4 on LoRaWAN and 1 by satellite."),
    ] = None,
    psnr: Annotated[
        float | None, typer.Option(metavar="DB", help="The quality to aim at. Default: 31.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="Default: 640 wide, but 320 on LoRaWAN and by satellite."),
    ] = None,
    model: ModelOption = None,
    frames: Annotated[int, typer.Option(min=1, metavar="N", help="Measure up to N images a link.")] = 24,
    constants: Annotated[
        Path | None, typer.Option(metavar="FILE", help="TOML with your own prices, radios and battery.")
    ] = None,
    show_constants: Annotated[
        bool, typer.Option("--show-constants", help="Print them with their sources, as a file to edit.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Work out frames a day, quality, data cost and battery life on each kind of link.

    It compares flcs with JPEG, AVIF and x265 on your own frames. Bytes and quality are measured, and battery
    life is an estimate.
    """
    from flcs_server.plan.constants import load_constants, to_toml
    from flcs_server.plan.links import NAMES, links_named
    from flcs_shared.images.files import list_images
    from flcs_shared.images.resize import parse_size

    values = load_constants(constants, psnr=psnr, **{f"{name}_frames_a_day": frames_a_day for name in NAMES})
    if show_constants:
        print(to_toml(values))
        return
    if folder is None:
        raise InputError("Give a folder of the camera's images, as in `flcs-server plan pictures`.")
    links, frame_size = links_named(link or (), values), parse_size(size)
    list_images(folder)  # A wrong path is reported before the slow imports.
    require("server")
    from flcs_model.load import load_model
    from flcs_server.plan import planner, report

    plans = planner.plan(folder, load_model(model), links, frames=frames, size=frame_size)
    print((report.to_json if as_json else report.to_text)(plans, values))
