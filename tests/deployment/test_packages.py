"""What goes into packages and bundles, for every board."""

import json
import subprocess
import sys

import pytest
from support.containers import REPOSITORY_ROOT, build_artifact

sys.path.append(str(REPOSITORY_ROOT / "packaging"))
from wheels import Project, load_boards

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project.build(tmp_path_factory.mktemp("wheel"))


@pytest.mark.parametrize(
    ("program", "name"),
    [
        *(("edge-agent", name) for name in load_boards()),
        ("mec-server", "bookworm"),
        ("mec-server", "jetpack6"),
    ],
)
def test_every_dependency_has_a_wheel(project, tmp_path, program, name):
    board, report = load_boards()[name], tmp_path / "report.json"
    only_resolve = ["--dry-run", "--ignore-installed", "--target", tmp_path, "--report", report]
    board.run_pip("install", *only_resolve, *project.list_requirements(program, board))
    chosen = [item["metadata"] for item in json.loads(report.read_text())["install"]]
    versions = {item["name"].lower(): item["version"] for item in chosen}
    print({name: versions.get(name) for name in ("grpcio", "onnxruntime", "zeroconf", "torch")})
    assert ("torch" in versions) == (program == "edge-agent")
    assert board.arch == "amd64" or not any(name.startswith("nvidia") for name in versions)


@pytest.mark.parametrize("target", ["mec-server:amd64", "edge-agent:amd64", "edge-agent:arm64"])
def test_lintian_finds_no_error(target):
    command = [
        "lintian",
        "--allow-root",
        "--fail-on=error",
        "--tag-display-limit=3",
        build_artifact(target),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
