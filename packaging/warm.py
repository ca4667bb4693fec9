"""Imports everything that the named packages may import, so that Python caches the bytecode.

A service cannot write that cache, and would compile torch anew for each job. Compiling every file
instead would take a board minutes, mostly for modules that are never used.
"""

import ast
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def iter_module_names(package: str) -> Iterator[str]:
    (directory,) = map(Path, importlib.import_module(package).__path__)
    for path in directory.rglob("*.py"):
        if path.stem != "__main__":
            yield ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(
                ".__init__"
            )
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


os.environ["ORT_DISABLE_TELEMETRY"] = "1"
warnings.simplefilter("ignore")
for package in sys.argv[1:]:
    for module in dict.fromkeys(iter_module_names(package)):
        with suppress(ImportError):  # of an extra that is not installed, or not a module at all
            importlib.import_module(module)
