"""Every number of a plan that is not measured, with its source. A TOML file can replace any of them."""

import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from flcs_shared.codec.body import MAX_SIDE, MIN_SIDE
from flcs_shared.errors import InputError
from flcs_shared.settings import byte_count, number, read_settings, whole
from flcs_shared.wire import airtime
from flcs_shared.wire.fragments import MIN_MESSAGE_BYTES
from flcs_shared.wire.one_way import DEFAULT_PARITY, MAX_MESSAGE_BYTES, MAX_PARITY

Constants: TypeAlias = Mapping[str, Any]
"""Numbers, apart from the name of LoRaWAN's region."""


class Constant(NamedTuple):
    default: float | str
    read: Callable[[Any], float | str]
    about: str


_ANY, _SOME = number(0, 10**6), number(0.0001, 10**9)
_BYTES, _PSNR, _PARITY = byte_count(0), number(10, 60, "dB"), whole(0, MAX_PARITY)
_HOLOGRAM = "Hologram's price in US dollars, as codeables.dev quotes it."


def _wish(link: str, frames: int, width: int) -> dict[str, Constant]:
    return {
        f"{link}_frames_a_day": Constant(frames, number(0.01, 86_400), "The frames that you want."),
        f"{link}_width": Constant(width, whole(MIN_SIDE, MAX_SIDE), "Their width in pixels."),
    }


def _session(link: str, seconds: int, speed: int) -> dict[str, Constant]:
    return {
        f"{link}_daily_bytes": Constant(0, _BYTES, "The most to send in a day. 0 is no limit."),
        f"{link}_send_every": Constant(1, whole(1, 10_000), "Frames to a connection, as in --send-every."),
        f"{link}_connect_seconds": Constant(seconds, _ANY, "To join the network and log in. Assumed."),
        f"{link}_bytes_a_second": Constant(speed, byte_count(1), "Upwards. Assumed."),
    }


GROUPS: Mapping[str, Mapping[str, Constant]] = {
    "What you want": {
        "psnr": Constant(31, _PSNR, "The quality that every codec aims at."),
        "least_psnr": Constant(26, _PSNR, "A full link lowers the quality this far, and then drops frames."),
        "daylight_hours": Constant(12, number(0.1, 24), "A day's frames are spread over these."),
    },
    "The node: a Raspberry Pi Zero 2 W that a power board switches off between frames": {
        "battery_wh": Constant(37, _SOME, "10,000 mAh at 3.7 V."),
        "battery_usable": Constant(0.8, number(0.01, 1), "The share left after conversion. Assumed."),
        "off_watts": Constant(0.0025, _ANY, "The power board's own draw, 0.5 mA at 5 V. Assumed."),
        "boot_joules": Constant(9.5, _ANY, "Debian 12 as shipped, measured by Manawyrm (Hackaday, 2024)."),
        "idle_watts": Constant(0.6, _SOME, "Measured by CNX Software (2021)."),
        "awake_seconds": Constant(8, _ANY, "To start Python, settle the camera and shut down. Assumed."),
        "busy_watts": Constant(1.2, _ANY, "While one core encodes. Assumed."),
        "cpu_slowdown": Constant(10, _ANY, "The node's time to encode, over this machine's. Assumed."),
    },
    "MQTT over TLS, on Wi-Fi and cellular": {
        "connection_bytes": Constant(
            6500, _BYTES, "To open a connection, as Pushy gives it for its own MQTT."
        ),
        "header_share": Constant(
            0.08, number(0, 10), "52 B of TCP/IP a 1,448 B segment, and as much for its ACK."
        ),
    },
    "Wi-Fi": {
        **_wish("wifi", 48, 640),
        **_session("wifi", 4, 250_000),
        "wifi_watts": Constant(0.5, _ANY, "The radio's draw while connected. Assumed."),
        "wifi_monthly_fee": Constant(0, _ANY, "Your own network."),
        "wifi_price_per_mb": Constant(0, _ANY, "Your own network."),
    },
    "Cellular: LTE-M": {
        **_wish("cellular", 48, 640),
        **_session("cellular", 10, 15_000),
        "cellular_watts": Constant(0.9, _ANY, "Amid Monogoto's 100-360 mA while connected (2022), at 3.8 V."),
        "cellular_monthly_fee": Constant(1, _ANY, _HOLOGRAM),
        "cellular_price_per_mb": Constant(0.03, _ANY, _HOLOGRAM),
    },
    "LoRaWAN, one way": {
        **_wish("lorawan", 4, 320),
        "lorawan_region": Constant(airtime.DEFAULT_REGION, airtime.read_region, "Or US915, AU915 or AS923."),
        "lorawan_spreading_factor": Constant(
            7, whole(*airtime.SPREADING_FACTORS), "It sets a packet's size and airtime."
        ),
        "lorawan_daily_airtime": Constant(
            airtime.FAIR_USE_S, number(1, 86_400, "seconds"), "Seconds. The Things Network's fair use."
        ),
        "lorawan_parity": Constant(DEFAULT_PARITY, _PARITY, "Percent of packets, as in --parity."),
        "lorawan_watts": Constant(0.15, _ANY, "An SX1262 at +14 dBm, 45 mA (RF Essentials), at 3.3 V."),
        "lorawan_duty_cycle": Constant(
            0.01, number(0.0001, 1), "The node stays on to wait. 1 if the modem queues, or in US915 or AU915."
        ),
        "lorawan_message_seconds": Constant(3, _ANY, "The least that the node stays on a packet. Assumed."),
        "lorawan_monthly_fee": Constant(0, _ANY, "A community network."),
    },
    "Satellite: Iridium short burst data, one way": {
        **_wish("satellite", 1, 320),
        "satellite_daily_bytes": Constant(3400, _BYTES, "The most to pay for in a day. 0 is no limit."),
        "satellite_message_bytes": Constant(
            340, whole(MIN_MESSAGE_BYTES, MAX_MESSAGE_BYTES), "The most that a RockBLOCK sends at once."
        ),
        "satellite_parity": Constant(0, _PARITY, "None, for a modem that reports each delivery."),
        "satellite_watts": Constant(0.8, _ANY, "During a transfer, by Iridium's guide to the 9602N."),
        "satellite_message_seconds": Constant(40, _SOME, "Under a clear sky, by Pixhawk's RockBLOCK page."),
        "satellite_credit_bytes": Constant(50, byte_count(1), "A message is billed in whole credits."),
        "satellite_credit_price": Constant(0.16, _ANY, "US dollars, by Pixhawk's RockBLOCK page."),
        "satellite_monthly_fee": Constant(15, _ANY, "Line rental. Assumed."),
    },
}
_ALL = {name: constant for group in GROUPS.values() for name, constant in group.items()}


def load_constants(path: Path | None = None, **changes: float | str | None) -> Constants:
    """The defaults, under the file's values, under `changes`."""
    given = read_settings(path, _ALL) if path else {}
    constants: dict[str, Any] = {name: constant.default for name, constant in _ALL.items()}
    for source, values in (f" in {path}", given), ("", {k: v for k, v in changes.items() if v is not None}):
        for name, value in values.items():
            try:
                constants[name] = _ALL[name].read(value)
            except ValueError as expected:
                raise InputError(f"{name}{source} must be {expected}, not {str(value)[:40]!r}.") from None
    airtime.max_payload(constants["lorawan_region"], constants["lorawan_spreading_factor"])
    if (
        constants["lorawan_region"] in airtime.WITHOUT_DUTY_CYCLE
        and "lorawan_duty_cycle" not in given | changes
    ):
        constants["lorawan_duty_cycle"] = 1
    return constants


def to_toml(constants: Constants) -> str:
    lines = ["# For `flcs-server plan --constants FILE`. A line that you delete keeps its default."]
    for title, group in GROUPS.items():
        lines += ["", f"## {title}"]
        for name, constant in group.items():
            value = constants[name]
            about = constant.about if value == constant.default else "Your own value."
            lines += [
                *(f"# {line}" for line in textwrap.wrap(about, 100)),
                f'{name} = "{value}"' if isinstance(value, str) else f"{name} = {value:.16g}",
            ]
    return "\n".join(lines)
