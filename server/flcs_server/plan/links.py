"""What sending one frame takes on each kind of link, and how long a battery then lasts.

Every codec gets the same packets, parity and prices.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from flcs_edge.config import Config
from flcs_server.plan.constants import Constants
from flcs_shared.codec.encoder import DEFAULT_KEY_INTERVAL
from flcs_shared.errors import InputError
from flcs_shared.terminal.text import DAY_S
from flcs_shared.wire.airtime import airtime, max_payload
from flcs_shared.wire.one_way import KEY_INTERVAL, Cut

_KEY_FRAME = 3  # the most that one takes, in mean frames


class Load(NamedTuple):
    bytes: float  # on the link, with headers and parity
    seconds: float  # for which the node stays on
    joules: float  # of the radio alone
    price: float
    share: float  # of all that the link may carry in a day


@dataclass(frozen=True)
class Link:
    name: str
    constants: Constants

    key_interval = DEFAULT_KEY_INTERVAL
    paced = False  # whether the limit holds for any 24 hours, and not only on average

    def __getitem__(self, key: str) -> float:
        return cast("float", self.constants[f"{self.name}_{key}"])

    def interval(self, frames_a_day: float) -> float:
        """The usual seconds from one frame to the next."""
        return self._window(frames_a_day) / frames_a_day

    def room(self, load: Load) -> float:
        """How many such frames the link carries in a day."""
        return 1 / load.share

    def fill(self, load: Load, frames_a_day: float) -> float:
        """Over 1 if there is no room for so many such frames."""
        return load.share * frames_a_day

    def node_settings(self, frames_a_day: float, load: Load) -> dict[str, Any]:
        """Those that set a node up for this link, as its config file names them."""
        settings: dict[str, Any] = {"once": True, "interval": math.ceil(self.interval(frames_a_day))}
        half = self._window(frames_a_day) / 2
        start, end = (time.strftime("%H:%M", time.gmtime(DAY_S / 2 + side)) for side in (-half, half))
        if start != end:
            settings["daylight"] = f"{start}-{end}"
        if (longest := _KEY_FRAME * load.seconds) > Config.deadline / 2:
            settings["deadline"] = math.ceil(Config.deadline + longest)
        return settings | self._radio()

    def load(self, frame_bytes: int) -> Load:
        raise NotImplementedError

    def _radio(self) -> dict[str, Any]:
        raise NotImplementedError

    def _window(self, frames_a_day: float) -> float:
        return DAY_S if frames_a_day <= 1 else 3600 * self.constants["daylight_hours"]

    def _share(self, sent: float, seconds: float) -> float:
        return max(sent / (self["daily_bytes"] or math.inf), seconds / DAY_S)


class Mqtt(Link):
    def load(self, frame_bytes: int) -> Load:
        sent = frame_bytes * (1 + self.constants["header_share"])
        sent += self.constants["connection_bytes"] / self["send_every"]
        seconds = self["connect_seconds"] / self["send_every"] + sent / self["bytes_a_second"]
        price = sent / 10**6 * self["price_per_mb"]
        return Load(sent, seconds, seconds * self["watts"], price, self._share(sent, seconds))

    def _radio(self) -> dict[str, Any]:
        return {"send_every": self["send_every"]} if self["send_every"] > 1 else {}


class Lorawan(Link):
    key_interval = KEY_INTERVAL
    paced = True

    def room(self, load: Load) -> float:
        """Some 24 hours hold one more wake than others, and a node that is off cannot wait for airtime."""
        return max(1 / load.share - 1, min(1 / load.share, 1))

    def fill(self, load: Load, frames_a_day: float) -> float:
        return load.share * (frames_a_day + (frames_a_day > 1))

    def load(self, frame_bytes: int) -> Load:
        factor = int(self["spreading_factor"])
        cut = Cut(max_payload(self.constants["lorawan_region"], factor), int(self["parity"]))
        messages = cut.cost(frame_bytes) // cut.max_packet
        on_air = messages * airtime(cut.max_packet, factor)
        seconds = max(messages * self["message_seconds"], on_air / self["duty_cycle"])
        share = max(on_air / self["daily_airtime"], seconds / DAY_S)
        return Load(cut.cost(frame_bytes), seconds, on_air * self["watts"], 0, share)

    def _radio(self) -> dict[str, Any]:
        return {key: self[key] for key in ("region", "spreading_factor", "daily_airtime", "parity")}


class Satellite(Link):
    key_interval = KEY_INTERVAL

    def load(self, frame_bytes: int) -> Load:
        cut = Cut(int(self["message_bytes"]), int(self["parity"]))
        sent = cut.cost(frame_bytes)
        messages = sent // cut.max_packet
        seconds = messages * self["message_seconds"]
        price = messages * math.ceil(cut.max_packet / self["credit_bytes"]) * self["credit_price"]
        return Load(sent, seconds, seconds * self["watts"], price, self._share(sent, seconds))

    def _radio(self) -> dict[str, Any]:
        return {"one_way": True, "max_packet": self["message_bytes"], "parity": self["parity"]}


def battery_days(constants: Constants, frames_a_day: float, encode_seconds: float, load: Load) -> float:
    """For a node that is off between frames, unless leaving it on draws less. Encoding was timed here."""
    idle, busy = constants["idle_watts"], encode_seconds * constants["cpu_slowdown"]
    awake = constants["awake_seconds"] + busy + load.seconds
    work = busy * max(constants["busy_watts"] - idle, 0) + load.joules
    waking = frames_a_day * (constants["boot_joules"] + awake * idle) + DAY_S * constants["off_watts"]
    return float(_joules(constants) / (min(waking, DAY_S * idle) + frames_a_day * work))


def days_left_on(constants: Constants) -> float:
    """For a node that idles all day and sends nothing."""
    return _joules(constants) / float(DAY_S * constants["idle_watts"])


def _joules(constants: Constants) -> float:
    return float(3600 * constants["battery_wh"] * constants["battery_usable"])


_KINDS = {"wifi": Mqtt, "cellular": Mqtt, "lorawan": Lorawan, "satellite": Satellite}
NAMES = tuple(_KINDS)


def links_named(names: Sequence[str], constants: Constants) -> list[Link]:
    """All of them, if none is named."""
    wanted = {name.strip().lower().replace("-", "") for name in names} or set(NAMES)
    if unknown := sorted(wanted - set(NAMES)):
        raise InputError(f"There is no link {unknown[0]!r}. Choose from {', '.join(NAMES)}.")
    return [kind(name, constants) for name, kind in _KINDS.items() if name in wanted]
