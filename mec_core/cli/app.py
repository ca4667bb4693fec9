"""Typer set-up shared by the three command-line programs."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from mec_core.system.process import get_package_version
from mec_core.wire import PROTOCOL_VERSION

MAX_TOKEN_LENGTH = 1 << 16


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mecfl {get_package_version()}, protocol {PROTOCOL_VERSION}")
        raise typer.Exit


VersionOption = Annotated[
    bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
]


def create_app(description: str) -> typer.Typer:
    """Return a Typer application with plain-text help and a `--version` option."""
    app = typer.Typer(
        help=description,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )

    @app.callback()
    def parse_global_options(version: VersionOption = False) -> None:
        pass

    return app


def read_token(argument: str) -> str:
    """Return `argument`, or for "-" a line of standard input, which no process list shows."""
    return sys.stdin.readline(MAX_TOKEN_LENGTH) if argument == "-" else argument


def format_repeated_options(**options: Iterable[object] | None) -> list[str]:
    """Return one `--name=value` argument for each value that is not None."""
    pairs = ((name, value) for name, values in options.items() for value in values or ())
    return [f"--{name}={value}" for name, value in pairs if value is not None]
