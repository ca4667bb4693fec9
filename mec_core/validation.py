"""Validation of device, cluster and job names, and sanitising of untrusted text."""

from mec_core.errors import ConfigError

DEFAULT_CLUSTER = "default"
STATISTICS_JOB_PREFIX = "census-"  # names of the jobs that `mecfl stats` submits
MAX_NAME_BYTES = 64  # the limit of an X.509 name attribute


def validate_name(name: str) -> str:
    """Return `name`, or raise `ValueError` as a pydantic validator must."""
    if not (
        name.isprintable() and name == name.strip() and 0 < len(name.encode()) <= MAX_NAME_BYTES
    ):
        raise ValueError(
            f"a name must be 1 to {MAX_NAME_BYTES} bytes of printable text, "
            "with no leading or trailing space"
        )
    return name


def require_valid_name(name: str) -> str:
    """Return `name`, or raise `ConfigError`."""
    try:
        return validate_name(name)
    except ValueError as error:
        raise ConfigError(f"{name[:80]!r} cannot be used: {error}") from None


def sanitise_text(text: str, limit: int = 400) -> str:
    """Truncate untrusted `text` to `limit` characters and replace unprintable ones with spaces."""
    return "".join(character if character.isprintable() else " " for character in text[:limit])
