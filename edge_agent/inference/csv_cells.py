"""Text cells for CSV output."""

import re

_FORMULA_PREFIX = re.compile(r"[=@\t\r]|[-+](?!\d+(\.\d+)?\Z)")


def escape_formula(cell: str) -> str:
    """A name may come from another device, and a spreadsheet must not evaluate it."""
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell
