"""The commands that say who may connect: enroll, revoke and password."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import DataOption, NodeArgument, open_model
from flcs_server.store import Store
from flcs_server.store.folder import data_folder
from flcs_shared.extras import require


def enroll(
    node: NodeArgument,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Where nodes reach the broker. Default: as last time."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: NODE.flcs-node.")] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="N", help="The TLS port. Default: as last time, or 8883."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model for this node. Default: the starter.")
    ] = None,
    data: DataOption = None,
) -> None:
    """Give a node a login, and write the file that `flcs-edge join` installs.

    A running `listen` accepts it at once.
    """
    require("server", "cryptography")
    from flcs_server.access.roster import Access

    folder, out = data_folder(data), out or Path(f"{node}.flcs-node")
    broker = Access(folder).enroll(node, out, _sampler(model, folder), host=host, port=port)
    sampler = model or "the starter"
    print(f"Enrolled {node} in {folder}. It will send to {broker} with the sampler of {sampler}.")
    print(f"Copy {out} to the node, and run `flcs-edge join` on it there. It holds a password.")


def revoke(node: NodeArgument, data: DataOption = None) -> None:
    """Take a node's login away. Its frames stay, and the name can be enrolled again."""
    from flcs_server.access.roster import Access

    Access(data_folder(data)).revoke(node)
    print(f"Revoked {node}. The embedded broker drops it now, and Mosquitto once it is reloaded.")


def _sampler(model_file: Path | None, data: Path) -> bytes:
    """A model goes into the store, so that the node's frames can be read whatever `listen` was given."""
    if model_file is None:
        from flcs_shared.codec.load import load_sampler

        return load_sampler().to_bytes()
    model = open_model(model_file, "cpu")
    with Store(data, create=True) as store:
        store.models.add(model, chosen=False)
    return model.sampler.to_bytes()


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
