"""The fast path for JSON rows gives the text parser's result, or leaves the rows to it."""

import json
import random

import numpy as np
import pytest

from edge_agent.inference.inputs import parse_json_inputs
from edge_agent.inference.typed_rows import TypedRowParser
from mec_core.data.schema import Column, Schema

COLUMNS = Column(name="Heat"), Column(name="a.b"), Column(name="door", categories=("open", "1"))
SCHEMA = Schema(shape=(4,), classes=("x", "y"), mean=(0, 0), scale=(1, 1), columns=COLUMNS)
NUMBERS = [0, -3, 1.234, 1234, 1e-50, 2**60 + 1, None]
CATEGORIES = ["open", "1", None]
OTHER_VALUES = [True, "1,5", " OPEN", "shut", "", 1, 1e30, 10**400, float("nan"), [1], {"b": 2}]


def test_an_accepted_body_has_the_features_of_the_text_parser():
    rng, parser, accepted_count = random.Random(0), TypedRowParser(SCHEMA), 0

    def draw_row():
        row = {rng.choice(["Heat", " heat"]): rng.choice(NUMBERS), "a.b": rng.choice(NUMBERS)}
        row |= {"door": rng.choice(CATEGORIES), "time": "2026-01-01 10:00"}
        if rng.random() < 0.4:
            row[rng.choice([*row, "a", "HEAT"])] = rng.choice(OTHER_VALUES)
        return row

    for _ in range(300):
        body = json.dumps([draw_row() for _ in range(rng.randint(1, 2))]).encode()
        if (feed := parser.parse_feed(body)) is None:
            continue
        accepted_count += 1
        inputs = parse_json_inputs(body, SCHEMA)
        (dataset,), rows = inputs.batches, np.arange(len(feed["x"]))
        assert np.array_equal(feed["x"], dataset.get_numeric_features(rows, SCHEMA), equal_nan=True)
        assert np.array_equal(feed["categories"], dataset.get_categorical_features(rows, SCHEMA))
        assert not inputs.notes
    assert 150 < accepted_count < 270


@pytest.mark.parametrize("body", [b"", b"[]", b"[1]", b'{"heat": 1}', b"\xff", b"[" * 4000])
def test_an_invalid_body_is_left_to_the_text_parser(body):
    assert TypedRowParser(SCHEMA).parse_feed(body) is None
