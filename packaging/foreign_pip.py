"""pip, for another system: `foreign_pip.py MACHINE PYTHON_VERSION ARGUMENT...`.

Even with `--platform`, pip evaluates environment markers on the host. It would fetch x86-64's
CUDA libraries for an Arm board, and leave out what only Python 3.10 needs.
"""

import platform
import runpy
import sys

machine, version = sys.argv.pop(1), f"{sys.argv.pop(1)}.0"
platform.machine = lambda: machine
platform.python_version = lambda: version
platform.python_version_tuple = lambda: tuple(version.split("."))
runpy.run_module("pip", run_name="__main__")
