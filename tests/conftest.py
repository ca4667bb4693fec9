import os

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # so that demos too use a GPU, if there is one
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

from support.containers import CACHE_DIRECTORY  # noqa: E402
from support.models import use_fast_exporter  # noqa: E402
from support.namespaces import NamespaceNetwork  # noqa: E402
from support.testbed import Testbed  # noqa: E402


@pytest.fixture(autouse=True, scope="session")
def isolate_cache_directory(tmp_path_factory):
    """Keep the operator's backbone cache out of the user's home. Model downloads stay cached."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(CACHE_DIRECTORY / "models")))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def limit_in_process_threads():
    """In-process devices have no worker to choose their threads. Child processes are unaffected."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def select_onnx_exporter(request, monkeypatch):
    if not request.node.get_closest_marker("system"):
        use_fast_exporter(monkeypatch)


@pytest.fixture
def testbed(tmp_path):
    with Testbed(tmp_path) as testbed:
        yield testbed


@pytest.fixture
def server(testbed):
    return testbed.start_server()


@pytest.fixture
def network(testbed):
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    network = NamespaceNetwork(testbed)
    testbed.on_exit(network.close)
    return network
