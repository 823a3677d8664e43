"""How long a LoRaWAN uplink is on the air, by the formula of Semtech's SX1276 data sheet."""

import math

SPREADING_FACTORS = range(7, 13)
MAX_PAYLOAD = {7: 222, 8: 222, 9: 115, 10: 51, 11: 51, 12: 51}
"""The most that an uplink carries in EU868, by spreading factor."""
FAIR_USE_S = 30
"""The airtime that The Things Network allows a device each day."""

_BANDWIDTH_HZ = 125_000
_LORAWAN_HEADER = 13
_PREAMBLE_SYMBOLS = 8 + 4.25


def airtime(payload: int, spreading_factor: int) -> float:
    """Seconds for `payload` application bytes at 125 kHz and coding rate 4/5, with header and CRC."""
    bits = 8 * (payload + _LORAWAN_HEADER) - 4 * spreading_factor + 28 + 16
    bits_a_symbol = spreading_factor - 2 * (spreading_factor >= 11)
    symbols = _PREAMBLE_SYMBOLS + 8 + 5 * math.ceil(bits / (4 * bits_a_symbol))
    return symbols * (1 << spreading_factor) / _BANDWIDTH_HZ
