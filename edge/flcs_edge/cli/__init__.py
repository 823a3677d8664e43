"""The `flcs-edge` command. Each subcommand imports heavy libraries only when it is run."""

import os

from flcs_shared.terminal import console
from flcs_shared.terminal.program import program

COMMANDS = [
    "capture:capture",
    "node:join",
    "node:doctor",
    "node:status",
    "node:adopt",
    "capture:encode",
]

app = program(__name__, "The camera node: capture, encode and send frames.", COMMANDS)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on matrices this small, more threads only spin
    console.run(app)
