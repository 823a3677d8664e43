"""Temperature and battery, as far as Linux's sysfs shows them."""

from pathlib import Path

SYSFS = Path("/sys/class")


def temperature_c(sysfs: Path = SYSFS) -> float | None:
    millidegrees = _number(sysfs / "thermal" / "thermal_zone0" / "temp")
    return None if millidegrees is None else millidegrees / 1000


def battery(sysfs: Path = SYSFS) -> tuple[int | None, int | None]:
    """The charge in percent and the voltage in millivolts of the first battery that powers the machine."""
    for supply in sorted(sysfs.glob("power_supply/*")):
        if _text(supply / "type") in ("Battery", "UPS") and _text(supply / "scope") != "Device":
            microvolts = _number(supply / "voltage_now")
            return _number(supply / "capacity"), None if microvolts is None else microvolts // 1000
    return None, None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    try:
        return int(_text(path))
    except ValueError:
        return None
