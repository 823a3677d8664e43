"""The `flcs-server` command. Each subcommand is a module here that imports heavy libraries only when run."""

from flcs_shared import console
from flcs_shared.commands import program

COMMANDS = [
    "listen:listen",
    "status:status",
    "enroll:enroll",
    "enroll:revoke",
    "password:password",
    "traits:traits",
    "region:region",
    "export:export",
    "classify:classify",
    "store:frames",
    "store:backup",
    "store:verify",
    "store:add_model",
    "store:rebind",
    "audits:audits",
    "rollout:rollout",
    "rollout:rollback",
    "reprocess:reprocess",
    "demo:demo",
    "decode:decode",
    "benchmark:benchmark",
    "plan:plan",
    "train:train",
    "evaluate:evaluate",
    "tables:tables",
]

app = program(
    __name__, "The server: receive, store and reconstruct frames, and train and measure models.", COMMANDS
)


def main() -> None:
    console.run(app)
