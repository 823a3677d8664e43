"""How much a LoRaWAN uplink carries in each region, and how long it is on the air."""

import math
from typing import Any

from flcs_shared.errors import InputError

SPREADING_FACTORS = (7, 12)  # the least and the greatest
DEFAULT_REGION = "EU868"
WITHOUT_DUTY_CYCLE = ("US915", "AU915")
FAIR_USE_S = 30
"""The airtime that The Things Network allows a device each day."""

# Bytes by spreading factor, from the LoRaWAN Regional Parameters, with room for a repeater. Where an uplink
# may last only 400 ms, SF10 carries 11 B, which is too few for flcs, and there is no SF11 or SF12.
_WITHIN_400_MS = {7: 222, 8: 125, 9: 53}
_MAX_PAYLOAD = {
    "EU868": {7: 222, 8: 222, 9: 115, 10: 51, 11: 51, 12: 51},
    "US915": _WITHIN_400_MS,
    "AU915": _WITHIN_400_MS,
    "AS923": _WITHIN_400_MS,
}
_BANDWIDTH_HZ = 125_000
_LORAWAN_HEADER = 13
_PREAMBLE_SYMBOLS = 8 + 4.25


def read_region(value: Any) -> str:
    """A reader of a setting, as in flcs_shared.settings."""
    if (region := str(value).strip().upper()) not in _MAX_PAYLOAD:
        raise ValueError(f"one of {', '.join(_MAX_PAYLOAD)}")
    return region


def max_payload(region: str, spreading_factor: int) -> int:
    """The most application bytes in one uplink."""
    sizes = _MAX_PAYLOAD[region]
    if spreading_factor not in sizes:
        raise InputError(
            f"At SF{spreading_factor}, an uplink in {region} has no room for a packet of flcs. "
            f"Use a spreading factor from {min(sizes)} to {max(sizes)}."
        )
    return sizes[spreading_factor]


def airtime(payload: int, spreading_factor: int) -> float:
    """Seconds for `payload` application bytes at 125 kHz and coding rate 4/5, with header and CRC.

    The formula is that of Semtech's SX1276 data sheet.
    """
    bits = 8 * (payload + _LORAWAN_HEADER) - 4 * spreading_factor + 28 + 16
    bits_a_symbol = spreading_factor - 2 * (spreading_factor >= 11)
    symbols = _PREAMBLE_SYMBOLS + 8 + 5 * math.ceil(bits / (4 * bits_a_symbol))
    return symbols * (1 << spreading_factor) / _BANDWIDTH_HZ
