"""flcs-edge join"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_edge.cli.node_options import ConfigOption, StateOption


def join(
    file: Annotated[Path, typer.Argument(help="The file that `flcs-server enroll` wrote.")],
    config: ConfigOption = None,
    state: StateOption = None,
) -> None:
    """Install this node's name, login, server address and sampler."""
    from flcs_edge.config import state_folder
    from flcs_edge.join import install

    enrolment = install(file, state_folder(config, state))
    print(f"This device is now {enrolment.node} and sends to {enrolment.broker}.")
    print(f"Delete {file}, which holds its password. Then run `flcs-edge doctor`, and start `capture` anew.")
