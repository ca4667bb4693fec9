"""The files in /etc/mecfl. They set option defaults, which the environment overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from mec_core.errors import ConfigError
from mec_core.system.state_files import CONFIG_DIRECTORY

_EXPECTED_SYNTAX_BY_TYPE: dict[type, str] = {
    str: "text in quotes",
    Path: "a path in quotes",
    float: "a number above 0, without quotes",
    list: 'a list, such as ["first", "second"]',
}


def create_config_option(filename: str, envvar: str, type_by_key: Mapping[str, type]) -> Any:
    """Return a `--config` option that loads defaults for the parameters in `type_by_key`.

    Its default is `filename` in `CONFIG_DIRECTORY`, which need not exist.
    """
    default_path = CONFIG_DIRECTORY / filename

    def load_defaults(context: typer.Context, path: Path | None) -> None:
        if not context.resilient_parsing and (path or default_path.exists()):
            context.default_map = read_config_file(path or default_path, type_by_key)

    return typer.Option(
        "--config",
        envvar=envvar,
        callback=load_defaults,
        is_eager=True,
        show_default=str(default_path),
        help="A file of defaults for the options.",
    )


def read_config_file(path: Path, type_by_key: Mapping[str, type]) -> dict[str, Any]:
    """Return the validated settings in `path`. Relative paths resolve against its directory."""
    from mec_core.toml_file import describe_unknown_key, read_toml

    settings = {}
    for key, raw_value in read_toml(path).items():
        if key not in type_by_key:
            raise ConfigError(f"{path}: {describe_unknown_key(key, type_by_key)}")
        if (value := _convert_value(raw_value, type_by_key[key], path.parent)) is None:
            expected_syntax = _EXPECTED_SYNTAX_BY_TYPE[type_by_key[key]]
            raise ConfigError(f"{path}: {key} = {raw_value!r:.60}; write {expected_syntax}")
        settings[key] = value
    return settings


def _convert_value(value: object, expected_type: type, base_directory: Path) -> object:
    """Return `value` as `expected_type`, or None if it is invalid."""
    match value:
        case str() if value.isprintable():
            converted: dict[type, object] = {str: value, Path: base_directory / value}
            return [value] if expected_type is list else converted.get(expected_type)
        case list() if expected_type is list:
            if all(_convert_value(item, str, base_directory) for item in value):
                return value
        case int() | float() if expected_type is float:
            if not isinstance(value, bool) and value > 0:
                return value
    return None
