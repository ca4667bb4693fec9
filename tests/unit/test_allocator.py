"""The worker's allocator settings, each in a new process."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, numpy, psutil
from edge_agent.worker.allocator import configure_allocator
configure_allocator(int(sys.argv[1]))
resident_bytes = psutil.Process().memory_info().rss
numpy.ones(10_000_000, numpy.float32)
print((psutil.Process().memory_info().rss - resident_bytes) >> 20)
"""


@pytest.mark.parametrize(("weight_count", "is_retained"), [(1_000_000, False), (10_000_000, True)])
def test_freed_memory_is_retained_only_for_a_large_model(weight_count, is_retained):
    retained_mib = int(subprocess.check_output([sys.executable, "-c", PROGRAM, str(weight_count)]))
    assert (retained_mib > 30) == is_retained
