"""flcs-server enroll and revoke"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import DataOption, NodeArgument
from flcs_server.places import data_folder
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
    from flcs_server.access import Access

    folder, out = data_folder(data), out or Path(f"{node}.flcs-node")
    broker = Access(folder).enroll(node, out, _sampler(model, folder), host=host, port=port)
    sampler = model or "the starter"
    print(f"Enrolled {node} in {folder}. It will send to {broker} with the sampler of {sampler}.")
    print(f"Copy {out} to the node, and run `flcs-edge join` on it there. It holds a password.")


def revoke(node: NodeArgument, data: DataOption = None) -> None:
    """Take a node's login away. Its frames stay, and the name can be enrolled again."""
    from flcs_server.access import Access

    Access(data_folder(data)).revoke(node)
    print(f"Revoked {node}. The embedded broker drops it now, and Mosquitto once it is reloaded.")


def _sampler(model_file: Path | None, data: Path) -> bytes:
    """A model goes into the store, so that the node's frames can be read whatever `listen` was given."""
    if model_file is None:
        from flcs_shared.sampler import load_sampler

        return load_sampler().to_bytes()
    require("server", "torch")
    from flcs_model.model import load_model
    from flcs_server.store import Store

    model = load_model(model_file, "cpu")
    with Store(data, create=True) as store:
        store.add_model(model, chosen=False)
    return model.sampler.to_bytes()
