"""The `flcs-server` command. Each subcommand is a module here that imports heavy libraries only when run."""

from flcs_shared.terminal import console
from flcs_shared.terminal.program import program

COMMANDS = [
    "listen:listen",
    "store:status",
    "access:enroll",
    "access:revoke",
    "access:password",
    "access:configure",
    "access:snap",
    "traits:traits",
    "traits:region",
    "export:export",
    "classify:classify",
    "export:frames",
    "store:backup",
    "store:verify",
    "store:add_model",
    "store:rebind",
    "rollout:audits",
    "rollout:rollout",
    "rollout:rollback",
    "store:reprocess",
    "compare:demo",
    "export:decode",
    "compare:benchmark",
    "compare:plan",
    "train:train",
    "train:evaluate",
    "train:tables",
]

app = program(
    __name__, "The server: receive, store and reconstruct frames, and train and measure models.", COMMANDS
)


def main() -> None:
    console.run(app)
