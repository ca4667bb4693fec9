"""Comparison of categories and labels, ignoring case, Unicode form and padding."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence

UNKNOWN_CATEGORY = -1


def normalise_category(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalise_label(text: str) -> str:
    """A single letter keeps its case: in character recognition, "a" and "A" are two classes."""
    return text if len(text) == 1 else normalise_category(text)


def match_categories(values: Iterable[str], known_values: Sequence[str]) -> list[int]:
    """Return each value's index in `known_values`, or `UNKNOWN_CATEGORY`. An exact match wins."""
    index_by_value = {value: index for index, value in enumerate(known_values)}
    index_by_key = {normalise_category(value): index for value, index in index_by_value.items()}
    return [
        index_by_value.get(value, index_by_key.get(normalise_category(value), UNKNOWN_CATEGORY))
        for value in values
    ]


def merge_spellings(values: Iterable[str], normalise: Callable[[str], str]) -> tuple[str, ...]:
    """Keep one spelling of each value. Sort text alphabetically, then integers numerically."""
    spelling_by_key = {normalise(value): value for value in sorted(set(values), reverse=True)}
    keys = sorted(spelling_by_key, key=lambda key: (len(key) * key.isdigit(), key))
    return tuple(spelling_by_key[key] for key in keys)
