"""flcs-server audits"""

import json
from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import DataOption
from flcs_server.places import data_folder
from flcs_shared.errors import InputError
from flcs_shared.units import amount


def audits(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Default: every node.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the node's pictures to train/ and unseen/ here."),
    ] = None,
    data: DataOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every audit.")] = False,
) -> None:
    """Show the true PSNR of audited frames, or write out the audit pictures."""
    from flcs_server.span import iso
    from flcs_server.store import Store
    from flcs_server.upkeep import audits as stored
    from flcs_server.upkeep.summary import fleet_upkeep, psnr_series

    if out and not node:
        raise InputError(
            "Name the node whose pictures to write, as in `flcs-server audits north --out FOLDER`."
        )
    with Store(data_folder(data)) as store:
        stored.index_all(store)
        if node and out:
            print(f"Wrote {stored.export(store, node, out)} pictures to {out}.")
            return
        found = {
            name: stored.listed(store, name) for name in ([node] if node else stored.audited_nodes(store))
        }
        if as_json:
            print(
                json.dumps(
                    {"nodes": {name: [audit.facts() for audit in some] for name, some in found.items()}}
                )
            )
            return
        if not any(found.values()):
            print(f"There are no audits yet. {stored.HOW_TO_GET_MORE}")
            return
        for time, psnr in psnr_series(store, node) if node else ():
            print(f"{iso(time)}  {psnr:.1f} dB")
        fleet = fleet_upkeep(store)
        for name, some in found.items():
            pictures, size = (
                sum(audit.width > 0 for audit in some),
                amount(sum(audit.bytes for audit in some)),
            )
            line = f"{name}: {len(some)} audits in {size}, {pictures} with a picture."
            if (now := fleet.get(name)) and now.psnr is not None:
                line += (
                    f" True PSNR is {now.psnr:.1f} dB.{' The scene has left the model behind.' * now.behind}"
                )
            print(line)
