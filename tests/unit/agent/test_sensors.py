"""Temperature and battery readings from mock sysfs trees."""

import os

import pytest

from edge_agent.sensors import read_battery_percent, read_temperature


def write_attributes(directory, **attributes):
    directory.mkdir(parents=True)
    for name, value in attributes.items():
        (directory / name).write_text(f"{value}\n")


def test_zone_that_returns_eagain_and_hwmon_sensor_do_not_hide_a_hot_zone(tmp_path):
    zones = tmp_path / "class/thermal"
    write_attributes(zones / "thermal_zone0", type="cv0-thermal")
    write_attributes(zones / "thermal_zone1", type="cpu-thermal", temp=95_000)
    write_attributes(tmp_path / "class/hwmon/hwmon0", name="nvme", temp1_input=40_000)
    # A non-blocking read of an empty FIFO that has a writer fails with EAGAIN.
    os.mkfifo(fifo := zones / "thermal_zone0/temp")
    with fifo.open("r+b", buffering=0):
        assert read_temperature(tmp_path) == 95


@pytest.mark.parametrize(
    ("name", "value"),
    [("PMIC-Die", 100_000), ("cv1-thermal", -256_000), ("ambient", 65_535_000), ("gpu", "N/A")],
)
def test_meaningless_reading_is_ignored(tmp_path, name, value):
    write_attributes(tmp_path / "class/thermal/thermal_zone0", type=name, temp=value)
    assert read_temperature(tmp_path) is None
    write_attributes(tmp_path / "class/hwmon/hwmon0", name="cpu_thermal", temp1_input=41_500)
    assert read_temperature(tmp_path) == 41.5


MOUSE = {"type": "Battery", "scope": "Device", "status": "Discharging", "capacity": 5}
BATTERY = {"type": "Battery", "status": "Discharging", "capacity": 40}


@pytest.mark.parametrize(
    ("supplies", "expected"),
    [
        ([], None),
        ([MOUSE], None),
        ([MOUSE, BATTERY], 40),
        ([BATTERY, BATTERY | {"status": "Unknown", "capacity": 80}], 60),
        ([BATTERY | {"status": "Charging"}], None),
        ([BATTERY | {"present": 0}], None),
        ([BATTERY, {"type": "Mains", "online": 1}], None),
        ([BATTERY | {"status": "Unknown"}, {"type": "USB", "online": 0}], 40),
        ([{"type": "Battery", "status": "Discharging", "charge_now": 1, "charge_full": 4}], 25),
    ],
)
def test_only_a_battery_that_powers_the_host_counts(tmp_path, supplies, expected):
    for index, attributes in enumerate(supplies):
        write_attributes(tmp_path / f"class/power_supply/supply{index}", **attributes)
    assert read_battery_percent(tmp_path) == expected
