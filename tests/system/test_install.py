import json
import site
import sys
from pathlib import Path

import pytest
from support.namespaces import run_process

pytestmark = pytest.mark.system

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed_outside_the_checkout(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    pip, package = [sys.executable, "-m", "pip"], f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run_process(*pip, "wheel", "--no-deps", CHECKOUT)
        (package,) = tmp_path.glob("mecfl-*.whl")
    run_process(sys.executable, "-m", "venv", "--without-pip", "venv")
    run_process(*pip, "--python", "venv/bin/python", "install", "--no-deps", package)
    # Dependencies are borrowed, to save minutes. A path added so does not bring the checkout along.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])

    assert str(packages) in run_process("venv/bin/python", "-c", "import mec_core; print(mec_core)")
    result = json.loads(
        run_process("venv/bin/mecfl", "demo", "--devices", 3, "--rounds", 10, "--json")
    )
    assert result["accuracy"] > 0.5
