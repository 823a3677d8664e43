"""Options of the codec, which `encode` and `capture` share. None stands for the default."""

from pathlib import Path
from typing import Annotated

import typer

from flcs_shared.fragments import MIN_MESSAGE_BYTES
from flcs_shared.rate import DEFAULT_QUALITY

SamplerOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A .npz or .onnx file from flcs-export. Default: the starter."),
]
SizeOption = Annotated[
    str | None, typer.Option(metavar="WxH", help="Frame size. Default: 640 wide at the source's aspect.")
]
QualityOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=100,
        metavar="1..100",
        help=f"Higher is finer and costs more bytes. Default: {DEFAULT_QUALITY}.",
    ),
]
MaxBytesOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="BYTES", help="Make a frame coarser until it fits, headers included."),
]
MaxPacketOption = Annotated[
    int | None,
    typer.Option(min=MIN_MESSAGE_BYTES, metavar="BYTES", help="Split frames into packets of this size."),
]
