"""Options that the node's commands and the server's both take."""

from typing import Annotated

from typer import Option

TimeFormatOption = Annotated[
    str | None,
    Option(metavar="FORMAT", help="How the names give a time that is not read right, as %d-%m-%Y_%H%M."),
]
TakenEveryOption = Annotated[
    float | None,
    Option(min=0.001, max=1e7, metavar="SECONDS", help="Between a video's frames. Default: as it plays."),
]
