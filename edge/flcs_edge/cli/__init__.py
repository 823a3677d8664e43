"""The `flcs-edge` command. Each subcommand is a module here that imports heavy libraries only when run."""

import os
from importlib import import_module

import typer

from flcs_shared import console

# "module:name" under this package, in the order of --help. The name is a function, or a Typer for a group.
COMMANDS: list[str] = [
    "capture:capture",
    "join:join",
    "doctor:doctor",
    "status:status",
    "status:adopt",
    "encode:encode",
]

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def _root() -> None:
    """The camera node: capture, encode and send frames."""


for _entry in COMMANDS:
    _module, _name = _entry.split(":")
    _command = getattr(import_module(f"{__name__}.{_module}"), _name)
    if isinstance(_command, typer.Typer):
        app.add_typer(_command, name=_module)
    else:
        app.command()(_command)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on matrices this small, more threads only spin
    console.run(app)
