"""Commands that work on the store, whether or not `listen` is running."""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import (
    DataOption,
    NodeArgument,
    OutFolderOption,
    RayOption,
    RefineOption,
    SinceOption,
    UntilOption,
    open_model,
    open_store,
)
from flcs_server.times import parse_span
from flcs_shared.errors import FlcsError
from flcs_shared.terminal.console import say
from flcs_shared.terminal.text import amount

_LISTED_FAULTS = 100


def backup(out: OutFolderOption, data: DataOption = None) -> None:
    """Copy the packets, models and logins. To restore, give the copy to --data."""
    from flcs_server.admin.backup import back_up

    with open_store(data) as store:
        print(f"Backed up {amount(back_up(store, out))} to {out}.")


def verify(
    data: DataOption = None,
    decode: Annotated[bool, typer.Option("--decode", help="Also unpack every frame. Slow.")] = False,
) -> None:
    """Check that every stored packet and model is still what was received."""
    from flcs_server.admin.verify import faults

    count = 0
    with open_store(data) as store:
        for count, fault in enumerate(faults(store, decode=decode), 1):
            if count <= _LISTED_FAULTS:
                say(fault)
    if count:
        raise FlcsError(f"The store has {count} faults. Keep it, and restore a backup to a new folder.")
    print("The store is sound.")


def add_model(file: Annotated[Path, typer.Argument(metavar="MODEL")], data: DataOption = None) -> None:
    """Copy a model into the store. A running `listen` takes up the frames that waited for it."""
    with open_store(data) as store:
        model = open_model(file)
        store.models.add(model)
    print(f"Model {model.id} now reconstructs the frames of sampler {model.sampler.id}.")


def rebind(node: NodeArgument, data: DataOption = None) -> None:
    """Free a node's name for the device that replaces it."""

    with open_store(data) as store:
        store.nodes.unbind(node)
    print(f"The next device that sends as {node} gets the name.")


def reprocess(
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: every node.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the model that new frames would get.")
    ] = None,
    refine: RefineOption = None,
    ray: RayOption = None,
    data: DataOption = None,
) -> None:
    """Rebuild stored frames with a better decoder or more refinement.

    It works while `listen` runs. If it is stopped, the same command goes on where it was.
    """
    start, end = parse_span(since, until)
    with open_store(data, "torch") as store:
        from flcs_server.worker import reprocess as job

        decoder = open_model(model) if model else None
        totals = job.reprocess(
            store, node or (), since=start, until=end, model=decoder, refine=refine, ray=ray
        )
    print(f"Rebuilt {totals.rebuilt} frames.")
    for count, why in (
        (totals.current, "were already made with this model and refinement"),
        (totals.other_sampler, "were left, since their sampler is not this model's"),
        (totals.unreconstructed, "were left, since `listen` has not reconstructed them"),
    ):
        if count:
            print(f"{count} {why}.")
    if totals.failed:
        raise FlcsError(
            f"{totals.failed} frames could not be rebuilt. `flcs-server verify` checks the store."
        )
