"""`mecfl tokens`: list and cancel enrolment tokens."""

import json
import time
from typing import Annotated, Any

import typer

from mecfl.commands.options import JsonOption, StateOption, create_client


def tokens(
    cancel: Annotated[str, typer.Option(metavar="ID", help="Cancel this token.")] = "",
    as_json: JsonOption = False,
    state: StateOption = None,
) -> None:
    """List the tokens that can still be used, or cancel one."""
    with create_client(state) as client:
        message = client.cancel_token(cancel) if cancel else ""
        rows = client.tokens()
    if as_json:
        print(json.dumps({"tokens": rows}, indent=2))
    elif message:
        print(message)
    elif rows:
        _print_tokens(rows)
    else:
        print("No usable tokens. `mecfl token` creates one.")


def _print_tokens(rows: list[dict[str, Any]]) -> None:
    table = [("ID", "ROLE", "CLUSTER", "USES LEFT", "EXPIRES", "CREATED BY")]
    table += [
        (
            row["id"],
            row["role"],
            row["cluster"] or "-",
            str(row["remaining_uses"]),
            time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(row["expires"])),
            row["created_by"] or "unknown",
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
