import pytest

from edge_agent.policy import OwnerPolicy, read_policy
from edge_agent.telemetry import HostTelemetry, get_pause_reason
from mec_core.errors import MecflError


@pytest.mark.parametrize(
    ("celsius", "battery_percent", "is_paused", "expected_reason"),
    [
        (78, 22, False, ""),
        (81, None, False, "too hot"),
        (78, None, True, "too hot"),
        (None, 19, False, "low on battery"),
        (None, 22, True, "low on battery"),
        (74, 26, True, ""),
    ],
)
def test_a_board_pauses_at_a_limit_and_resumes_with_hysteresis(
    celsius, battery_percent, is_paused, expected_reason
):
    telemetry = HostTelemetry(0, 0, 1 << 30, celsius, battery_percent)
    reason = get_pause_reason(telemetry, OwnerPolicy(), is_paused)
    assert reason.partition(":")[0] == expected_reason


def test_a_misspelt_policy_key_is_an_error(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text("max_celcius = 60")
    with pytest.raises(MecflError, match="did you mean 'max_celsius'"):
        read_policy(path)
