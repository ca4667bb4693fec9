"""Validation of the privacy keys of a job."""

import pytest
from support.recording_fleet import (
    DECLARED_SCHEMA,
    LOCAL_DP_KEYS,
    make_job,
)

from mec_core.errors import MecflError


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"protection": "sealed", "defence": "rafl"}, "nothing to screen"),
        ({"protection": "sealed", "min_devices": 2}, "requires 3 devices"),
        ({"protection": "grouped", "min_devices": 6}, "requires 9 devices"),
        ({"protection": "grouped", "auto_cluster": True}, "class means"),
        ({"epsilon": 8, "auto_cluster": True}, "class means"),
        ({"epsilon": 8, "model": "dense:4 batch-norm"}, "voids DP-SGD"),
        ({"epsilon": 8, "privacy": "none"}, "conflicts with epsilon = 8"),
        ({"privacy": "record"}, "requires `epsilon`"),
        (LOCAL_DP_KEYS | {"privacy": "central", "defence": "krum"}, "voids the sensitivity bound"),
        (LOCAL_DP_KEYS | {"privacy": "distributed"}, "requires secure aggregation"),
        (LOCAL_DP_KEYS | {"declared": None}, "set `declared`, or `start_from`"),
        (LOCAL_DP_KEYS | {"declared": DECLARED_SCHEMA | {"scale": [1]}}, "12"),
    ],
)
def test_job_whose_keys_void_the_guarantee_is_refused(keys, expected_message):
    with pytest.raises(MecflError, match=expected_message):
        make_job(**keys)
