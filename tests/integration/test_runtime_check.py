"""The `doctor` check of onnxruntime."""

import os

import pytest

from edge_agent.runtime_check import check_onnxruntime
from mec_core.errors import MecflError


def test_working_onnxruntime_passes():
    assert check_onnxruntime().endswith("runs a model on the CPU")


def test_abort_at_import_is_reported_with_a_remedy(tmp_path, monkeypatch):
    script = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    (tmp_path / "onnxruntime.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(MecflError, match=r"onnxruntime fails \(Aborted\).*nvpmodel"):
        check_onnxruntime()
