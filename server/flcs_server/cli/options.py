"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

NodeArgument = Annotated[str, Argument(metavar="NODE", help="The node's name.")]
DataOption = Annotated[
    Path | None, Option(metavar="DIR", help="The server's data. Default: this user's data folder.")
]
SinceOption = Annotated[str | None, Option(metavar="TIME", help="Such as 2027-05-01, in UTC.")]
UntilOption = Annotated[str | None, Option(metavar="TIME", help="Up to, and without, this time.")]
OutFolderOption = Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
ModelOption = Annotated[Path | None, Option(metavar="FILE", help="Default: the starter.")]
RefineOption = Annotated[
    int | None, Option(min=0, max=10_000, metavar="N", help="Refinement steps. Default: the model's.")
]
RayOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Reconstruct on Ray: local, auto or HOST:PORT.")
]
WebPortOption = Annotated[
    int | None,
    Option(min=0, max=65535, metavar="N", help="The dashboard's. Default: 8760, or the next that is free."),
]
