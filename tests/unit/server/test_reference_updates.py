"""The larger site's updates, as they are stored in a checkpoint's state."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.round_updates import make_round_updates

from mec_core.errors import ProtocolError
from mec_server.replication.reference_updates import (
    decode_reference_updates,
    encode_reference_updates,
)

ROW = np.arange(8.0)


def send_update(class_indices):
    round_updates = make_round_updates([ROW])
    update = replace(round_updates.updates[0], class_indices=class_indices)
    state = encode_reference_updates("larger", [update])
    plan = SimpleNamespace(update_layout=round_updates.layout)
    return decode_reference_updates(state, plan)["larger"][0]


def test_an_update_keeps_its_values_and_classes():
    received = send_update((0, 7))
    assert received.delta.decode().tolist() == ROW.tolist()
    assert received.class_indices == (0, 7)


@pytest.mark.parametrize("class_index", ["a", 1.5, -1, None])
def test_an_invalid_class_index_is_a_protocol_error(class_index):
    with pytest.raises(ProtocolError, match="invalid class index"):
        send_update((class_index,))
