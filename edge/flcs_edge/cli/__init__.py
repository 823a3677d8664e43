"""The `flcs-edge` command. Each subcommand is a module here that imports heavy libraries only when run."""

import os

from flcs_shared import console
from flcs_shared.commands import program

COMMANDS = [
    "capture:capture",
    "join:join",
    "doctor:doctor",
    "status:status",
    "status:adopt",
    "encode:encode",
]

app = program(__name__, "The camera node: capture, encode and send frames.", COMMANDS)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on matrices this small, more threads only spin
    console.run(app)
