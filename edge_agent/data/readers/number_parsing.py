"""Parsing numbers in any common locale. A file has one decimal mark; ambiguity is an error."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from mec_core.tensors.weights import Array

MISSING_VALUE_MARKERS = {
    *("", "-", "--", "–", "—", "?", ".", "na", "n/a", "n.a.", "nan", "null", "nil", "none", "\\n"),
    *("inf", "+inf", "-inf", "infinity", "-infinity", "-nan", "<na>", "nat", "undefined"),
    *("missing", "unavailable", "unknown", "offline", "error", "err", "mm"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
MAX_MAGNITUDE = 1e30  # anything larger counts as missing, like infinity
DECIMAL_MARK_VOTE_COUNT = 100  # unambiguous cells after which inference stops
# In place of a decimal mark that no cell has shown: 1.234 is a fraction, and 1,234 is ambiguous.
ASSUMED_DECIMAL_POINT = "assumed ."

_SYMBOL_TRANSLATION = str.maketrans("−－．０１２３４５６７８９", "--.0123456789", "$€£¥")
_NUMERAL = re.compile(r"\(?[-+]? ?[.,]?\d[\d.,'’\s]{0,60}([eE][-+]?\d+)?\s?%?\)?", re.ASCII)
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d+([.,]\d+ ?| |(?=°))[^\d\s]{1,6}")
_PATTERN_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{separator}'’ ]\d{{2,3}})*[{separator}'’ ]\d{{3}})"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, separator in (".,", ",.")
}


class NotANumberError(ValueError):
    """The cell is a word, and not a number in an unexpected format."""


def has_unit(cell: str) -> bool:
    return bool(_NUMBER_WITH_UNIT.fullmatch(cell.strip()))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_VALUE_MARKERS


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(_normalise_symbols(cell)))


def infer_decimal_mark(cells: Iterable[str]) -> str:
    """Return the mark that most cells require, or an empty string if none requires one."""
    votes = {".": 0, ",": 0}
    for cell in filter(is_numeral, cells):
        text = _normalise_symbols(cell).strip("()% ")
        marks = [mark for mark in votes if _PATTERN_BY_DECIMAL_MARK[mark].fullmatch(text)]
        if len(marks) == 1:
            votes[marks[0]] += 1
            if votes[marks[0]] == DECIMAL_MARK_VOTE_COUNT:
                break
    return max(votes, key=votes.__getitem__) if any(votes.values()) else ""


def parse_number(cell: str, decimal_mark: str) -> float:
    """Return NaN for a missing value. The message of a `ValueError` does not quote `cell`."""
    if is_missing(cell):
        return math.nan
    if not is_numeral(cell):
        if has_unit(cell):
            raise ValueError("has a unit or a trailing symbol; remove that, or drop the column")
        raise NotANumberError("is not a number")
    text = _normalise_symbols(cell)
    if text[:1] + text[-1:] == "()":  # a negative number in accounting format
        text = "-" + text[1:-1]
    if is_percentage := text.endswith("%"):
        text = text[:-1].rstrip()
    if decimal_mark not in _PATTERN_BY_DECIMAL_MARK:
        if _AMBIGUOUS_NUMBER.fullmatch(text) and ("," in text or not decimal_mark):
            raise ValueError(
                "may have a decimal mark or a thousands separator; "
                "write it without the separator, or with a fourth decimal"
            )
        decimal_mark = infer_decimal_mark([text]) or "."
    if not (is_numeral(text) and _PATTERN_BY_DECIMAL_MARK[decimal_mark].fullmatch(text)):
        raise ValueError(
            f"is not a number such as 12{decimal_mark}5; correct it, empty it or drop the column"
        )
    value = float(re.sub(rf"[^-+\deE{decimal_mark}]", "", text).replace(",", "."))
    if not abs(value) < MAX_MAGNITUDE:
        return math.nan
    return value / 100 if is_percentage else value


def parse_plain_numbers(cells: Sequence[str], decimal_mark: str) -> Array | None:
    """Vectorised fast path. Return None if any cell needs `parse_number`."""
    text = "\n".join(cells)
    if "_" in text or not text.isascii() or ("." in text and decimal_mark in (",", "")):
        return None
    literals = text.replace(",", ".").split("\n") if decimal_mark == "," else cells
    if len(literals) != len(cells):
        return None
    if "" in literals:
        literals = [literal or "nan" for literal in literals]
    with suppress(ValueError):
        values = np.fromiter(map(float, literals), float, len(literals))
        values[np.abs(values) >= MAX_MAGNITUDE] = np.nan
        return values
    return None


def _normalise_symbols(cell: str) -> str:
    return " ".join(cell.translate(_SYMBOL_TRANSLATION).split())
