"""The commands that reconstruct frames without `listen`: decode and reprocess."""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import (
    DataOption,
    OutFolderOption,
    RayOption,
    RefineOption,
    SinceOption,
    UntilOption,
)
from flcs_server.store.folder import data_folder
from flcs_server.times import parse_span
from flcs_shared.errors import FlcsError
from flcs_shared.extras import require


def decode(
    packets: Annotated[Path, typer.Argument(help="A folder of packets, as flcs-edge encode writes.")],
    out: OutFolderOption,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The model of the node's sampler. Default: the starter."),
    ] = None,
    refine: RefineOption = None,
) -> None:
    """Turn packets into PNG frames, named in capture order.

    A packet that cannot be decoded is named and skipped, and the exit code is then 1.
    """
    require("server")
    from flcs_model.load import load_model
    from flcs_server.offline.decode import decode_folder

    totals = decode_folder(packets, out, load_model(model), refine=refine)
    lost = f" {totals.undecodable} more could not be decoded." if totals.undecodable else ""
    if totals.concealed:
        lost += f" {totals.concealed} of those written were lost on the link, and repeat the picture before."
    print(f"{totals.written} frames in {out}.{lost}")
    if totals.problems or not totals.written:
        raise typer.Exit(1)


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
    require("server", "torch")
    start, end = parse_span(since, until)
    from flcs_server.store import Store
    from flcs_server.worker import reprocess as job

    with Store(data_folder(data)) as store:
        decoder = None
        if model:
            from flcs_model.load import load_model

            decoder = load_model(model)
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
