import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.factories import make_table_dataset

from edge_agent.data import spill_buffer
from edge_agent.data.readers.arrays import write_npz
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from mec_core.data.schema import Schema
from mec_core.errors import DataError
from mec_server.initialisation.schema_merge import merge_summaries

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


def test_a_large_fortran_order_array_is_memory_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(spill_buffer, "MAX_IN_MEMORY_BYTES", 100)
    x = np.asfortranarray([PIXELS, PIXELS // 2])
    np.savez_compressed(tmp_path / "a.npz", x=x, y=[0, 1])
    dataset = read_dataset(tmp_path / "a.npz").train
    assert isinstance(dataset.x, np.memmap) and (dataset.x == x.transpose(0, 3, 1, 2)).all()


def test_windows_are_scaled_by_channel_and_one_hot_labels_are_converted(tmp_path):
    x = np.random.default_rng(0).normal(0, [1, 1000], (50, 16, 2))
    np.savez(tmp_path / "a.npz", x=x, y=np.eye(2)[np.arange(50) % 2])
    dataset = read_dataset(tmp_path / "a.npz").train
    assert dataset.x.shape == (50, 2, 16) and dataset.y[:3].tolist() == [0, 1, 0]
    assert dataset.summarise().deviation == pytest.approx([1, 1000], rel=0.1)
    schema = Schema(shape=(1, 16, 2), classes=("0", "1"), mean=(0,), scale=(1,))  # a stored model's
    dataset = read_dataset(tmp_path / "a.npz", ColumnSelection(schema=schema)).train
    assert (dataset.x[:, 0] == x).all()


def test_idx_files_are_read_with_or_without_gzip(tmp_path):
    images = struct.pack(">4B3I", 0, 0, 8, 3, *PIXELS.shape) + PIXELS.tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (labels_path := tmp_path / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\1\0\0\0\6abcdef")
    assert (read_dataset(tmp_path).train.x[:, 0] == PIXELS).all()
    labels_path.write_bytes(labels_path.read_bytes()[:-1])
    with pytest.raises(DataError, match="not a valid IDX file"):
        read_dataset(tmp_path)


def test_a_decompression_bomb_and_a_pickle_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match="unpacks to"):
        read_dataset(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", x=np.array([{}]), y=[0])
    with pytest.raises(DataError, match="pickled"):
        read_dataset(tmp_path / "a.npz")


def test_a_table_round_trips_through_npz_with_its_header(tmp_path):
    dataset = make_table_dataset(tmp_path, "a,b,y\n1,on,x\n,off,z\n").train
    write_npz(tmp_path / "a.npz", dataset)
    restored = read_dataset(tmp_path / "a.npz").train
    assert restored.summarise().to_json() == dataset.summarise().to_json()


@given(st.integers(0, 10**6), st.integers(0, 255))
def test_a_corrupt_npz_is_read_correctly_or_refused(tmp_path_factory, offset, byte):
    np.savez(stream := io.BytesIO(), x=np.eye(2), y=[0, 1])
    content = bytearray(stream.getvalue())
    content[offset % len(content)] = byte
    (path := tmp_path_factory.getbasetemp() / "corrupt.npz").write_bytes(content)
    try:
        assert (read_dataset(path).train.x == np.eye(2)).all()
    except DataError as error:
        assert "corrupt.npz" in str(error)


@pytest.mark.parametrize("shape", [(200, 3), (200, 3, 20)])
def test_a_spike_in_an_npz_does_not_set_the_scale_and_is_clipped(tmp_path, shape):
    x = np.random.default_rng(0).normal(20, 2, shape)
    x[7, 1] = 1e9
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(200) % 2)
    dataset = read_dataset(tmp_path / "a.npz").train
    schema, _ = merge_summaries({"d": dataset.summarise()})
    assert schema.mean + schema.scale == pytest.approx([20] * 3 + [2] * 3, rel=0.1)
    assert dataset.preprocess_inputs(np.array([7]), schema).max() == schema.input_limit
