"""The wheels that a board needs, fetched on any Linux computer."""

import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

PACKAGING_DIRECTORY = Path(__file__).resolve().parent
CHECKOUT = PACKAGING_DIRECTORY.parent
MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}
EXTRAS = {"edge-agent": ("privacy", "forest"), "mec-server": ("server",)}


@dataclass(frozen=True)
class Board:
    """A row of boards.txt."""

    name: str
    arch: str
    glibc: str
    python: str
    source: str
    pins: tuple[str, ...]

    def run_pip(self, command: str, *arguments: object) -> None:
        machine, max_glibc_minor = MACHINES[self.arch], int(self.glibc.partition(".")[2])
        tags = [
            *(f"manylinux_2_{minor}" for minor in range(max_glibc_minor, 16, -1)),
            "manylinux2014",
        ]
        target = [f"--platform={tag}_{machine}" for tag in tags]
        target += [f"--python-version={self.python}", "--only-binary=:all:"]
        pip = [sys.executable, PACKAGING_DIRECTORY / "foreign_pip.py", machine, self.python]
        run_process(*pip, command, "--quiet", *target, *arguments)


def load_boards() -> dict[str, Board]:
    rows = (line.split() for line in (PACKAGING_DIRECTORY / "boards.txt").read_text().splitlines())
    return {row[0]: Board(*row[:5], tuple(row[5:])) for row in rows if row and row[0] != "#"}


@dataclass(frozen=True)
class Project:
    """mecfl's own wheel."""

    wheel: Path

    @classmethod
    def build(cls, directory: Path) -> "Project":
        run_process(
            sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", directory, CHECKOUT
        )
        return cls(next(directory.glob("mecfl-*.whl")))

    @property
    def version(self) -> str:
        return self.wheel.name.split("-")[1]

    def list_requirements(self, program: str, board: Board) -> list[str]:
        """List pip (for plug-ins) and the dependencies. Only an agent gets the board's torch."""
        with zipfile.ZipFile(self.wheel) as wheel:
            metadata = message_from_bytes(wheel.read(f"mecfl-{self.version}.dist-info/METADATA"))
        requirements = ["pip", *(board.pins if program == "edge-agent" else ())]
        for line in metadata.get_all("Requires-Dist", []):
            requirement, _, extra = line.partition("; extra == ")
            if extra.strip("'\"") in ("", *EXTRAS[program]) and not re.match(r"torch\b", line):
                requirements.append(requirement)
        return requirements


def run_process(*command: object, **options: object) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)
