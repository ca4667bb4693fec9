"""Reading of hand-written TOML files."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli

from mec_core.errors import ConfigError

MAX_FILE_BYTES = 1 << 20


def describe_unknown_key(key: str, known_keys: Iterable[str]) -> str:
    """Return an error message that suggests the most similar of `known_keys`."""
    matches = difflib.get_close_matches(key.lower(), list(known_keys), n=1)
    return f"unknown key {key!r}; " + (f"did you mean {matches[0]!r}?" if matches else "remove it")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a UTF-8 TOML file of at most `MAX_FILE_BYTES`, or raise `ConfigError`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB; name a TOML file of settings instead")
    try:
        return tomli.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f'{path}: {error}; write each line as key = "text" or key = 12') from None
