"""The options that the node's commands share. None stands for the default."""

from pathlib import Path
from typing import Annotated

import typer

from flcs_shared.wire.fragments import MIN_MESSAGE_BYTES
from flcs_shared.wire.one_way import DEFAULT_PARITY, MAX_PARITY

ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Options beat it.")]
StateOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="For the outbox and login. Default: this user's state folder."),
]

SamplerOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A .npz or .onnx file from flcs-export. Default: the starter."),
]
SizeOption = Annotated[
    str | None, typer.Option(metavar="WxH", help="Scale frames to fit within this. Default: 640 wide.")
]
QualityOption = Annotated[
    int | None,
    typer.Option(min=1, max=100, metavar="1..100", help="Higher is finer and costs more bytes. Default: 50."),
]
PlantQualityOption = Annotated[
    int | None,
    typer.Option(min=1, max=100, metavar="1..100", help="A higher quality for the parts that hold plants."),
]
MaxBytesOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="BYTES", help="Make a frame coarser until it fits, headers included."),
]
MaxPacketOption = Annotated[
    int | None,
    typer.Option(min=MIN_MESSAGE_BYTES, metavar="BYTES", help="Split frames into packets of this size."),
]
KeyIntervalOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Frames from key frame to key frame. Default: 256, or 8 one way."),
]
OneWayOption = Annotated[
    bool, typer.Option("--one-way", help="For a link with no acknowledgements: add parity to mend losses.")
]
ParityOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=MAX_PARITY,
        metavar="PERCENT",
        help=f"One way: the share of packets that are parity. Default: {DEFAULT_PARITY}.",
    ),
]
