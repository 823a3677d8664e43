"""flcs-server decode"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import OutFolderOption, RefineOption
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
    from flcs_model.model import load_model
    from flcs_server.offline.decode import decode_folder

    totals = decode_folder(packets, out, load_model(model), refine=refine)
    lost = f" {totals.undecodable} more could not be decoded." if totals.undecodable else ""
    if totals.concealed:
        lost += f" {totals.concealed} of those written were lost on the link, and repeat the picture before."
    print(f"{totals.written} frames in {out}.{lost}")
    if totals.problems or not totals.written:
        raise typer.Exit(1)
