"""An offline bundle: the installer, with every wheel and, where needed, a Python."""

import os
import shutil
import tarfile
from pathlib import Path

from wheels import CHECKOUT, Board, Project, run_process

CONDA_PLATFORMS = {"arm64": "linux-aarch64", "amd64": "linux-64"}
BUNDLED_FILES = (
    *("packaging/install.sh", "packaging/warm.py", "packaging/etc/agent.toml", "docs/deploy.md"),
    *("packaging/etc/policy.toml", "systemd/edge-agent.service", "systemd/edge-agent.sysusers"),
    "systemd/template.sed",
)


def build_bundle(project: Project, board: Board, root: Path, dist: Path) -> Path:
    """Build a tar file with a checkout's layout and a one-row boards.txt."""
    if board.source == "conda":
        _install_python(board, root / "python")
    board.run_pip(
        "download", "--dest", root / "wheels", *project.list_requirements("edge-agent", board)
    )
    shutil.copy(project.wheel, root / "wheels")
    for part in BUNDLED_FILES:
        (root / part).parent.mkdir(exist_ok=True)
        shutil.copy(CHECKOUT / part, root / part)
    row = [board.name, board.arch, board.glibc, board.python, board.source, *board.pins]
    (root / "packaging/boards.txt").write_text(" ".join(row) + "\n")
    (root / "install.sh").symlink_to("packaging/install.sh")
    bundle = dist / f"edge-agent_{project.version}_{board.name}.tar"
    with tarfile.open(bundle, "w") as tar:  # wheels are compressed already
        tar.add(root, "edge-agent", filter=_set_root_owner)
    return bundle


def _install_python(board: Board, directory: Path) -> None:
    if not shutil.which("micromamba"):
        raise SystemExit(f"error: {board.name} needs a Python from conda-forge; install micromamba")
    run_process(
        *("micromamba", "create", "--yes", "--quiet", "--no-pyc", "--always-copy"),
        *("--override-channels", "--channel=conda-forge", f"python={board.python}"),
        f"--platform={CONDA_PLATFORMS[board.arch]}",
        *(f"--prefix={directory}", "--relocate-prefix=/opt/edge-agent/python"),
        env=os.environ | {"CONDA_OVERRIDE_GLIBC": board.glibc},
    )
    shutil.rmtree(directory / "conda-meta")  # it names the builder's directories


def _set_root_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode &= ~0o022
    return member
