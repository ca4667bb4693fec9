"""Protection of CSV output against formula injection in spreadsheets."""

import re

# Matches at the start of a cell. In some locales, spreadsheets also split cells at semicolons.
_FORMULA_START_PATTERN = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")


def escape_csv_formula(value: object) -> object:
    """Insert an apostrophe wherever a spreadsheet would start a formula in the string `value`.

    Values of other types are returned unchanged, so negative numbers keep their sign.
    """
    return _FORMULA_START_PATTERN.sub(r"\1'", value) if isinstance(value, str) else value
