"""An estimate of how long a node's battery lasts."""

from flcs_server.plan.constants import Constants
from flcs_server.plan.links import Load
from flcs_server.span import DAY_S


def battery_days(constants: Constants, frames_a_day: float, encode_seconds: float, load: Load) -> float:
    """For a node that is off between frames, unless leaving it on draws less. Encoding was timed here."""
    idle, busy = constants["idle_watts"], encode_seconds * constants["cpu_slowdown"]
    awake = constants["awake_seconds"] + busy + load.seconds
    work = busy * max(constants["busy_watts"] - idle, 0) + load.joules
    waking = frames_a_day * (constants["boot_joules"] + awake * idle) + DAY_S * constants["off_watts"]
    return _joules(constants) / (min(waking, DAY_S * idle) + frames_a_day * work)


def days_left_on(constants: Constants) -> float:
    """For a node that idles all day and sends nothing."""
    return _joules(constants) / (DAY_S * constants["idle_watts"])


def _joules(constants: Constants) -> float:
    return 3600 * constants["battery_wh"] * constants["battery_usable"]
