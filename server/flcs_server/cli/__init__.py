"""The `flcs-server` command. Each subcommand is a module here that imports heavy libraries only when run."""

from flcs_shared import console
from flcs_shared.commands import program

COMMANDS = [
    "listen:listen",
    "status:status",
    "enroll:enroll",
    "enroll:revoke",
    "store:frames",
    "store:backup",
    "store:verify",
    "store:add_model",
    "store:rebind",
    "demo:demo",
    "decode:decode",
    "benchmark:benchmark",
    "train:train",
    "evaluate:evaluate",
]

app = program(
    __name__, "The server: receive, store and reconstruct frames, and train and measure models.", COMMANDS
)


def main() -> None:
    console.run(app)
