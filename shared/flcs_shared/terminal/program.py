"""Builds a command-line program from the functions of its package."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup


def group(summary: str, **options: Any) -> typer.Typer:
    """A program, or a command that has commands of its own."""
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        **options,
    )


def program(package: str, summary: str, commands: Iterable[str]) -> typer.Typer:
    """`commands` are "module:name" under `package`, in the order of --help. Each names a function or a
    `group`, and is imported only when it is run or listed."""
    places = {command.partition(":")[2].replace("_", "-"): command.split(":") for command in commands}

    class Lazy(TyperGroup):
        def list_commands(self, _context: Any) -> list[str]:
            return list(places)

        def get_command(self, _context: Any, name: str) -> Any:
            if name not in places:
                return None
            module, attribute = places[name]
            target, holder = getattr(import_module(f"{package}.{module}"), attribute), group(summary)
            if isinstance(target, typer.Typer):
                holder.add_typer(target, name=name)
            else:
                holder.command(name)(target)
            return typer.main.get_group(holder).commands[name]

    app = group(summary, cls=Lazy)
    app.callback()(lambda: None)
    return app
