"""Which submissions repeat a stored job."""

import pytest

from mec_core.job.config import Job
from mec_server.federation.registry import JobEntry

BACKBONE_KEYS = {"backbone": "0" * 64 + ".safetensors"}
EARLIER_DEFAULTS = {"compression": "int8", "learning_rate": 0.05, "server_momentum": 0}


@pytest.mark.parametrize(
    ("stored_keys", "submitted_keys", "expected"),
    [
        (BACKBONE_KEYS | EARLIER_DEFAULTS, BACKBONE_KEYS, True),
        (BACKBONE_KEYS | EARLIER_DEFAULTS, BACKBONE_KEYS | {"server_momentum": 0.8}, False),
        (BACKBONE_KEYS, BACKBONE_KEYS, True),
        ({"window": 8, "server_momentum": 0.7}, {"window": 8}, True),
        ({"server_momentum": 0.7}, {}, False),
        ({"compression": "int8"}, {"compression": "int4"}, False),
        ({"compression": "sparse"}, {}, False),
    ],
)
def test_an_omitted_key_matches_only_its_current_or_earlier_default(
    stored_keys, submitted_keys, expected
):
    entry = JobEntry(Job.parse({"name": "job"} | stored_keys, "the stored job"))
    job = Job.parse({"name": "job"} | submitted_keys, "the job")
    assert entry.is_same_submission(job, submitted_keys) == expected
