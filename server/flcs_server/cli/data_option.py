"""The option that names the server's data folder."""

from pathlib import Path
from typing import Annotated

import typer

DataOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The server's data. Default: this user's data folder.")
]
