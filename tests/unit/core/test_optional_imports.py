import sys
from importlib import import_module

import pytest

from mec_core.errors import MissingDependencyError
from mec_core.optional_imports import require_dependency


@pytest.mark.parametrize(
    ("module_name", "extra", "remedy"),
    [
        ("polars", None, "install mecfl[parquet]"),
        ("sklearn", None, "install mecfl[server]"),
        ("sklearn", "forest", "install mecfl[forest]"),
        ("torch", None, "run it where mecfl was installed with pip"),
    ],
)
def test_a_missing_module_is_reported_with_its_remedy(monkeypatch, module_name, extra, remedy):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(MissingDependencyError) as raised, require_dependency("the test", extra):
        import_module(module_name)
    assert str(raised.value) == f"the test requires {module_name}; {remedy}"
