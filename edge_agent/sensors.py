"""The board's temperature and battery charge, read from sysfs.

psutil is not used here. It ignores the thermal zones if any hwmon sensor exists, fails if one zone
cannot be read, and takes a peripheral's battery for the host's.
"""

import os
from collections.abc import Iterator
from pathlib import Path

SYSFS = Path("/sys")

# Drivers report an absent or powered-down sensor with a value outside this range, such as -256.
MIN_CELSIUS, MAX_CELSIUS = -60, 150

_MAX_ATTRIBUTE_BYTES = 4096


def read_temperature(sysfs: Path = SYSFS) -> float | None:
    """Return the highest temperature of all thermal zones and hwmon sensors, in °C."""
    temperatures = (
        millidegrees / 1000
        for name, path in _iter_temperature_sensors(sysfs)
        # A Jetson's power management chip has a sensor that always reads 100 °C.
        if "PMIC" not in name and (millidegrees := _read_integer(path)) is not None
    )
    return max(
        (value for value in temperatures if MIN_CELSIUS <= value <= MAX_CELSIUS), default=None
    )


def read_battery_percent(sysfs: Path = SYSFS) -> float | None:
    """Return the mean charge of the batteries that power the host, or None on external power."""
    charges, is_discharging, external_states = [], False, []
    for supply in sysfs.glob("class/power_supply/*"):
        if _read_text(supply / "scope") == "Device":  # a mouse, a keyboard or a game controller
            continue
        if _read_text(supply / "type") not in ("Battery", "UPS"):
            external_states.append(_read_integer(supply / "online"))
        elif (
            _read_integer(supply / "present") != 0 and (charge := _read_charge(supply)) is not None
        ):
            charges.append(charge)
            is_discharging |= _read_text(supply / "status") == "Discharging"
    if not charges or any(external_states) or not (is_discharging or 0 in external_states):
        return None
    return sum(charges) / len(charges)


def _iter_temperature_sensors(sysfs: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name of each sensor and the file that has its value in millidegrees."""
    for zone in sysfs.glob("class/thermal/thermal_zone*"):
        yield _read_text(zone / "type"), zone / "temp"
    for pattern in "class/hwmon/*/temp*_input", "class/hwmon/*/device/temp*_input":
        for path in sysfs.glob(pattern):
            yield _read_text(path.with_name("name")), path


def _read_charge(battery: Path) -> float | None:
    if (percent := _read_integer(battery / "capacity")) is not None:
        return percent
    for quantity in "energy", "charge":
        current = _read_integer(battery / f"{quantity}_now")
        if current is not None and (full := _read_integer(battery / f"{quantity}_full")):
            return 100 * current / full
    return None


def _read_integer(path: Path) -> int | None:
    try:
        return int(_read_text(path))
    except ValueError:
        return None


def _read_text(path: Path) -> str:
    """Return an attribute, or "" if it is missing or its driver fails the read.

    A powered-down zone of a Jetson Orin fails with EAGAIN. `os.read` raises OSError for that,
    whereas Python's file objects return None or raise TypeError.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, _MAX_ATTRIBUTE_BYTES).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""
