"""Node names and MQTT topics. A node publishes on its `up` topic and subscribes to its `down` topic."""

import re

from flcs_shared.errors import InputError

ALL_UP = "flcs/+/up"
ALL_DOWN = "flcs/+/down"
CHIRPSTACK_UP = "application/+/device/+/event/up"
THINGS_STACK_UP = "v3/+/devices/+/up"
SERVER_LOGIN = "flcs_server"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_UP = re.compile(rf"flcs/({_NAME.pattern})/up")


def check_node_name(name: str) -> str:
    """Returns `name` if it is safe as a topic level, a user name and a folder name."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be a node's name. Use up to 63 letters (A-Z, a-z), digits, '-', '_' and '.', "
            "starting with a letter or digit."
        )
    if name == SERVER_LOGIN:
        raise InputError(f"{name!r} is the server's own login. Choose another name for the node.")
    return name


def up(node: str) -> str:
    return f"flcs/{check_node_name(node)}/up"


def down(node: str) -> str:
    return f"flcs/{check_node_name(node)}/down"


def sender(topic: str) -> str | None:
    """The node whose `up` topic this is, or None for any other topic."""
    match = _UP.fullmatch(topic)
    return match[1] if match and match[1] != SERVER_LOGIN else None
