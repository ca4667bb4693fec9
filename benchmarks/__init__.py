"""Benchmarks. Run each as a module from the repository's root: `python -m benchmarks.A.B`."""

import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]

sys.path.append(str(REPOSITORY_ROOT / "tests"))  # for the tests' `support` package
