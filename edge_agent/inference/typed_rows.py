"""The fast path for a few JSON rows whose values already have the types of the model's columns."""

import json
import math
from typing import Any

import numpy as np

from edge_agent.data.readers.number_parsing import MAX_MAGNITUDE
from mec_core.data.schema import Schema, normalise_column_name
from mec_core.tensors.weights import Array


class TypedRowParser:
    """Accepts null, a JSON number in a numeric column, and a category as the model spells it."""

    def __init__(self, schema: Schema) -> None:
        self._numeric_keys = [column.key for column in schema.numeric_columns]
        self._categories_by_key = {c.key: c.categories for c in schema.categorical_columns}

    def parse_feed(self, body: bytes) -> dict[str, Array] | None:
        """Return the graph's inputs by name, or None if `body` requires `parse_json_inputs`."""
        feed: dict[str, Array] = {}
        try:
            value = json.loads(body.decode())
            rows = list(map(_normalise_row, value if isinstance(value, list) else [value]))
            if self._numeric_keys:
                numbers = [[_encode_number(row[key]) for key in self._numeric_keys] for row in rows]
                feed["x"] = np.array(numbers, np.float32)
            if self._categories_by_key:
                feed["categories"] = np.array(list(map(self._encode_categories, rows)), object)
        except (ValueError, KeyError, RecursionError):
            return None
        return feed if rows and feed else None

    def _encode_categories(self, row: dict[str, Any]) -> list[str]:
        items = self._categories_by_key.items()
        if any(row[key] is not None and row[key] not in categories for key, categories in items):
            raise ValueError("a category is not in the schema")
        return [row[key] or "" for key in self._categories_by_key]


def _normalise_row(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict) or dict in map(type, row.values()):
        raise ValueError("a row is not a flat object")
    return {normalise_column_name(name): value for name, value in row.items()}


def _encode_number(value: Any) -> float:
    if value is None:
        return math.nan
    if type(value) not in (int, float) or not abs(value) < MAX_MAGNITUDE:
        raise ValueError("a value is not a number within MAX_MAGNITUDE")
    return float(value)
