"""flcs-server password"""

import sys
from typing import Annotated

import typer

from flcs_server.cli.options import DataOption
from flcs_server.places import data_folder


def password(
    data: DataOption = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Go back to this machine only, with no login.")
    ] = False,
) -> None:
    """Set the dashboard's password, which it needs beyond this machine.

    It is asked for, or read from standard input. A running `listen` follows at once.
    """
    from flcs_server.web.password import LONGEST, Password

    folder = data_folder(data)
    if remove:
        Password(folder).remove()
        print(f"The dashboard of {folder} has no password, and opens only on loopback.")
        return
    if sys.stdin.isatty():
        given = typer.prompt("New password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        given = sys.stdin.buffer.readline(8 * LONGEST).decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    Password(folder).set(given)
    print(f"The dashboard of {folder} now asks everybody for this password.")
