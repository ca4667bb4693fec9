"""A user's own model, defence or attack in a simulation: `FILE.py:FUNCTION` or a Python object.

A model or a defence is registered in this process as a plug-in, so it takes the same code path as
one that is installed on a fleet.
"""

import inspect
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from mec_core.errors import ConfigError
from mec_core.models.plugin import PLUGIN_PREFIX
from mec_server.defence.plugins import register_defence
from mecfl.simulator.scenario import Scenario

LOCAL_CODE_KEYS = "model", "defence"


def get_reference_path(value: object) -> Path | None:
    """Return the file of `FILE.py:FUNCTION`, or None if `value` has another form."""
    file_name = value.rpartition(":")[0] if isinstance(value, str) else ""
    return Path(file_name) if file_name.endswith(".py") else None


def is_local_code(value: object) -> bool:
    return callable(value) or hasattr(value, "aggregate") or get_reference_path(value) is not None


def load_local_code(value: Any, option: str) -> Any:
    """Return the object that `FILE.py:FUNCTION` names, running the file as any script would run.

    Any other `value` is returned unchanged. `option` is named in error messages.
    """
    if (path := get_reference_path(value)) is None:
        return value
    if not path.is_file():
        raise ConfigError(f"{path} does not exist; check the path in --{option}")
    try:
        definitions = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    name = value.rpartition(":")[2]
    if not is_local_code(definitions.get(name)):
        raise ConfigError(f"{path} has no function {name}; define it, or correct --{option}")
    return definitions[name]


def convert_to_reference(value: Any) -> str:
    """Return a name that another process can load: for local code, an absolute FILE.py:FUNCTION."""
    if isinstance(value, str):
        path = get_reference_path(value)
        return f"{path.absolute()}:{value.rpartition(':')[2]}" if path else value
    name, source_path = (
        getattr(value, "__qualname__", ""),
        getattr(inspect.getmodule(value), "__file__", ""),
    )
    if not (name.isidentifier() and source_path.endswith(".py")):
        raise ConfigError(
            f"{value!r} cannot be loaded by another process; define it at the top level of a "
            ".py file, or give FILE.py:NAME"
        )
    return f"{Path(source_path).absolute()}:{name}"


def find_local_code(scenario: Scenario) -> dict[str, Any]:
    """Return the scenario's `model` and `defence`, if they are local code.

    File paths are made absolute. One that is given in the job file is relative to that file.
    """
    keys, local_code = scenario.read_job_keys(), dict[str, Any]()
    for key in LOCAL_CODE_KEYS:
        value = keys.get(key)
        if get_reference_path(value):
            is_in_job_file = scenario.job_file and key not in scenario.job_keys
            directory = Path(scenario.job_file or "").parent if is_in_job_file else Path()
            local_code[key] = convert_to_reference(str(directory / str(value)))
        elif is_local_code(value):
            local_code[key] = value
    return local_code


def register_local_code(local_code: Mapping[str, Any]) -> dict[str, str]:
    """Register the result of `find_local_code`, and return the job keys that refer to it."""
    job_keys = {}
    for key, value in local_code.items():
        definition = load_local_code(value, key)
        name = _generate_plugin_name(value, definition)
        if key == "defence":
            register_defence(name, definition)
        else:
            from edge_agent.training.plugin_module import register_plugin  # loads torch

            register_plugin(name, definition)
        job_keys[key] = PLUGIN_PREFIX + name
    return job_keys


def _generate_plugin_name(value: object, definition: object) -> str:
    """Return the function's name, with a hash that keeps it apart from others of that name."""
    name = getattr(definition, "__name__", type(definition).__name__)
    identity = value if isinstance(value, str) else str(id(definition))
    return f"{re.sub(r'[^A-Za-z0-9_]', '', name)[:48]}.{xxhash.xxh32_hexdigest(identity.encode())}"
