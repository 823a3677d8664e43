"""The MQTT topics on which the server speaks to people's tools, and which node any topic is about.

Nodes can use none of the server's topics.
"""

import re

from flcs_shared.mqtt.topics import SERVER_LOGIN

SERVER_STATUS = f"flcs/{SERVER_LOGIN}/status"
HOME_ASSISTANT_STATUS = "homeassistant/status"


def alert(node: str) -> str:
    return f"flcs/{node}/alert"


def state(node: str) -> str:
    return f"flcs/{node}/state"


def image(node: str) -> str:
    return f"flcs/{node}/image"


def device(node: str) -> str:
    """The node's id in Home Assistant, whose topics may not have a dot."""
    return "flcs_" + node.replace("_", "__").replace(".", "_d")


def discovery(component: str, device: str, entity: str) -> str:
    return f"homeassistant/{component}/{device}/{entity}/config"


def subject(topic: str) -> str | None:
    """The node whose frames, acknowledgements, alerts or entities a topic carries, if any."""
    match topic.split("/", 3):
        case ["flcs", node, *_]:
            return node
        case ["homeassistant", _, name, _] if name.startswith("flcs_"):
            return re.sub("_(.)", lambda pair: pair[1].replace("d", "."), name.removeprefix("flcs_"))
    return None


ALL = (SERVER_STATUS, HOME_ASSISTANT_STATUS, alert("+"), state("+"), image("+"), discovery("+", "+", "+"))
