"""Options that every command with a state folder takes."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Options beat it.")]
StateOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="For the outbox and login. Default: this user's state folder."),
]
