"""The ways in which a node fails to deliver its frames."""

from flcs_shared.errors import FlcsError


class UndeliveredError(FlcsError):
    """Frames that are safe in the outbox and have not reached the server yet."""

    exit_code = 4


class NoAnswerError(UndeliveredError):
    def __init__(self, node: str) -> None:
        super().__init__(
            f"The broker is up, but no server answers {node}. Start `flcs-server listen` on that broker, and "
            "check that the broker's ACL lets this node use its topics."
        )


class NodeRejectedError(FlcsError):
    """A node that will not be heard until someone enrols or rebinds it."""

    exit_code = 5


class OverBudgetError(UndeliveredError):
    """Frames that wait for the daily budget."""
