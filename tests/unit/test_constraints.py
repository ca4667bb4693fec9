"""The torch that the documented pip install selects on each kind of computer."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement

CONSTRAINTS_PATH = Path(__file__).parents[2] / "constraints.txt"


@pytest.mark.parametrize(
    ("kernel_release", "expected"),
    [("6.12.47+rpt-rpi-v8", ["torch==2.9.1"]), ("5.15.148-tegra", [])],
    ids=["pi", "jetson"],
)
def test_a_pi_gets_a_cpu_torch_and_a_jetson_keeps_its_own(kernel_release, expected):
    environment = {"platform_machine": "aarch64", "platform_release": kernel_release}
    lines = CONSTRAINTS_PATH.read_text().splitlines()
    constraints = [Requirement(line) for line in lines if not line.startswith("#")]
    active = [c for c in constraints if c.marker.evaluate(environment)]
    assert [f"{c.name}{c.specifier}" for c in active] == expected
