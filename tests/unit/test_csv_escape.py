"""Escaping of spreadsheet formulas in CSV cells."""

from hypothesis import given
from hypothesis import strategies as st

from mecfl.reporting.csv_escape import escape_csv_formula


@given(st.text("=+-@;\t\r \"'a"))
def test_no_escaped_cell_starts_a_formula(text):
    escaped = escape_csv_formula(text)
    assert escaped.replace("'", "") == text.replace("'", "")
    assert not any(cell.lstrip('\t\r "').startswith(tuple("=+-@")) for cell in escaped.split(";"))
