"""The `flcs-server` command. Each subcommand is a module here that imports heavy libraries only when run."""

from importlib import import_module

import typer

from flcs_shared import console

# "module:name" under this package, in the order of --help. The name is a function, or a Typer for a group.
COMMANDS: list[str] = [
    "listen:listen",
    "status:status",
    "enroll:enroll",
    "enroll:revoke",
    "store:frames",
    "store:backup",
    "store:verify",
    "store:add_model",
    "store:rebind",
    "demo:demo",
    "decode:decode",
    "benchmark:benchmark",
    "train:train",
    "evaluate:evaluate",
]

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def _root() -> None:
    """The server: receive, store and reconstruct frames, and train and measure models."""


for _entry in COMMANDS:
    _module, _name = _entry.split(":")
    _command = getattr(import_module(f"{__name__}.{_module}"), _name)
    if isinstance(_command, typer.Typer):
        app.add_typer(_command, name=_module)
    else:
        app.command()(_command)


def main() -> None:
    console.run(app)
