"""Error reporting for imports of optional packages."""

from collections.abc import Iterator
from contextlib import contextmanager

from mec_core.errors import MissingDependencyError

# Any other module belongs to the `server` extra.
_EXTRA_BY_MODULE = {
    "dask": "lab",
    "distributed": "lab",
    "dp_accounting": "privacy",
    "joblib": "lab",
    "matplotlib": "lab",
    "opacus": "privacy",
    "polars": "parquet",
}


@contextmanager
def require_dependency(feature: str, extra: str | None = None) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to a `MissingDependencyError` that says what to install.

    `feature` is the subject of the message. `extra` overrides the extra that is derived from the
    name of the missing module.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        module_name = (error.name or "a missing module").partition(".")[0]
        remedy = f"install mecfl[{extra or _EXTRA_BY_MODULE.get(module_name, 'server')}]"
        if module_name == "torch":  # in no extra; only the server's Debian package omits it
            remedy = "run it where mecfl was installed with pip"
        raise MissingDependencyError(f"{feature} requires {module_name}; {remedy}") from None
