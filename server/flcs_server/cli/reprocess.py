"""flcs-server reprocess"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import DataOption, RayOption, RefineOption, SinceOption, UntilOption
from flcs_server.places import data_folder
from flcs_server.span import parse_span
from flcs_shared.errors import FlcsError
from flcs_shared.extras import require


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
    from flcs_server.reconstruct import reprocess as job
    from flcs_server.store import Store

    with Store(data_folder(data)) as store:
        decoder = None
        if model:
            from flcs_model.model import load_model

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
