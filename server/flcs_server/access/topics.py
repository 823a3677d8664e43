"""The MQTT topics on which the server speaks to people's tools. Nodes can use none of them."""

from flcs_shared.mqtt.topics import SERVER_LOGIN

SERVER_STATUS = f"flcs/{SERVER_LOGIN}/status"
HOME_ASSISTANT_STATUS = "homeassistant/status"


def alert(node: str) -> str:
    return f"flcs/{node}/alert"


def state(node: str) -> str:
    return f"flcs/{node}/state"


def image(node: str) -> str:
    return f"flcs/{node}/image"


def discovery(component: str, device: str, entity: str) -> str:
    return f"homeassistant/{component}/{device}/{entity}/config"


ALL = (SERVER_STATUS, HOME_ASSISTANT_STATUS, alert("+"), state("+"), image("+"), discovery("+", "+", "+"))
