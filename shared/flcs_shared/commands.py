"""Builds a command-line program from the functions of its package."""

from collections.abc import Iterable
from importlib import import_module

import typer


def program(package: str, summary: str, commands: Iterable[str]) -> typer.Typer:
    """`commands` are "module:function" under `package`, in the order of --help."""
    app = typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        module, name = command.split(":")
        app.command()(getattr(import_module(f"{package}.{module}"), name))
    return app
