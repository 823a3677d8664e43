"""Commands that work on the store, whether or not `listen` is running."""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import DataOption, NodeArgument, OutFolderOption, SinceOption, UntilOption
from flcs_server.store.folder import data_folder
from flcs_shared.errors import FlcsError
from flcs_shared.extras import require
from flcs_shared.terminal.console import say
from flcs_shared.terminal.text import amount

_LISTED_FAULTS = 100


def frames(
    node: NodeArgument,
    out: OutFolderOption,
    since: SinceOption = None,
    until: UntilOption = None,
    data: DataOption = None,
) -> None:
    """Write a node's frames as PNG files, making again any that are no longer kept."""
    from flcs_server.exports.stills import export
    from flcs_server.store import Store
    from flcs_server.times import parse_span

    start, end = parse_span(since, until)
    with Store(data_folder(data)) as store:
        written, failed = export(store, node, out, since=start, until=end)
    print(f"Wrote {written} frames to {out}.")
    if failed:
        raise FlcsError(f"{failed} frames could not be decoded. `flcs-server status` and `verify` say why.")


def backup(out: OutFolderOption, data: DataOption = None) -> None:
    """Copy the packets, models and logins. To restore, give the copy to --data."""
    from flcs_server.admin.backup import back_up
    from flcs_server.store import Store

    with Store(data_folder(data)) as store:
        print(f"Backed up {amount(back_up(store, out))} to {out}.")


def verify(
    data: DataOption = None,
    decode: Annotated[bool, typer.Option("--decode", help="Also unpack every frame. Slow.")] = False,
) -> None:
    """Check that every stored packet and model is still what was received."""
    from flcs_server.admin.verify import faults
    from flcs_server.store import Store

    count = 0
    with Store(data_folder(data)) as store:
        for count, fault in enumerate(faults(store, decode=decode), 1):
            if count <= _LISTED_FAULTS:
                say(fault)
    if count:
        raise FlcsError(f"The store has {count} faults. Keep it, and restore a backup to a new folder.")
    print("The store is sound.")


def add_model(file: Annotated[Path, typer.Argument(metavar="MODEL")], data: DataOption = None) -> None:
    """Copy a model into the store. A running `listen` takes up the frames that waited for it."""
    require("server", "torch")
    from flcs_model.load import load_model
    from flcs_server.store import Store

    with Store(data_folder(data)) as store:
        model = load_model(file)
        store.models.add(model)
    print(f"Model {model.id} now reconstructs the frames of sampler {model.sampler.id}.")


def rebind(node: NodeArgument, data: DataOption = None) -> None:
    """Free a node's name for the device that replaces it."""
    from flcs_server.store import Store

    with Store(data_folder(data)) as store:
        store.nodes.unbind(node)
    print(f"The next device that sends as {node} gets the name.")
