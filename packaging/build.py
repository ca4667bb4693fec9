"""Build Debian packages and bundles. Nothing is compiled, so any Linux host can run this."""

import argparse
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from bundles import build_bundle
from debs import build_deb
from wheels import CHECKOUT, EXTRAS, MACHINES, Board, Project, load_boards

DEB_GLIBC = "2.35"  # Ubuntu 22.04's: the oldest whose system Python is supported


def get_deb_board(arch: str, python: str) -> Board:
    row = load_boards()["bookworm" if arch == "arm64" else "pc"]
    return replace(row, glibc=DEB_GLIBC, python=python)


def main() -> None:
    debs = [f"{program}:{arch}" for program in EXTRAS for arch in MACHINES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="+", choices=[*debs, *load_boards()], help="packages or bundles"
    )
    parser.add_argument("--python", default="3.11", help="the version that a package will run on")
    parser.add_argument("--dist", type=Path, default=CHECKOUT / "dist")
    options = parser.parse_args()

    os.umask(0o022)
    options.dist.mkdir(parents=True, exist_ok=True)
    # Staged beside the result, since /tmp is often too small.
    with tempfile.TemporaryDirectory(dir=options.dist, prefix=".build") as staging_directory:
        project = Project.build(Path(staging_directory).absolute())
        for target in options.targets:
            (root := Path(staging_directory, target.replace(":", "-")).absolute()).mkdir()
            program, _, arch = target.partition(":")
            if arch:
                build_deb(project, program, get_deb_board(arch, options.python), root, options.dist)
            else:
                print("Built", build_bundle(project, load_boards()[target], root, options.dist))


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        raise SystemExit("error: the build failed; see the error above") from None
