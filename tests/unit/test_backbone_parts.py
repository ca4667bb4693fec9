"""Conversion, validation, transfer and feature caching of backbones."""

from functools import partial

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from support.backbones import (
    FEATURE_COUNT,
    make_backbone_model,
    write_backbone,
    write_colour_images,
)
from support.recording_fleet import make_job

from edge_agent.backbones.extractor import FeatureExtractor
from edge_agent.backbones.feature_cache import FeatureCache
from edge_agent.backbones.store import BackboneStore
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.errors import PolicyRefusalError
from edge_agent.policy import OwnerPolicy
from mec_core.backbones.file import read_backbone
from mec_core.backbones.validation import validate_backbone
from mec_core.errors import ConfigError, DataError, MecflError
from mec_core.messages import BackboneChunk, DescribeRequest, Refusal
from mec_core.reasons import Reason, ReasonCode
from mec_server.transport.backbone_sender import BackboneSender
from mecfl.backbones.conversion import choose_transformer_image_size, convert_onnx_model
from mecfl.backbones.preparation import get_cache_path, prepare_job_backbone, store_backbone

MISSING = Refusal(Reason(ReasonCode.BACKBONE_MISSING))


@pytest.fixture
def prepare_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def prepare_model(model=None, **keys):
        keys["backbone"] = str(write_backbone(tmp_path / "model.onnx", model))
        return get_cache_path(prepare_job_backbone(keys)["backbone"])

    return prepare_model


def send_file(store, path):
    contents = path.read_bytes()
    return store.receive_chunk(BackboneChunk(path.name, len(contents), 0, contents))


def add_custom_operator(model):
    model.graph.node[1].domain = "com.example"


def add_external_data(model):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "identity.json")


def add_randomness(model):
    model.graph.node[1].op_type = "RandomNormalLike"


def add_batch_mean(model):
    model.graph.node[1].CopyFrom(helper.make_node("Softmax", ["convolved"], ["map"], axis=0))


def add_second_output(model):
    model.graph.output.append(model.graph.input[0])


@pytest.mark.parametrize(
    ("modify_model", "expected_message"),
    [
        (add_custom_operator, "custom operator 'Relu'"),
        (add_external_data, "external data"),
        (add_randomness, "control flow or randomness"),
        (add_batch_mean, "other features in a batch"),
        (add_second_output, "2 outputs"),
    ],
)
def test_invalid_graph_is_refused_with_its_cause(prepare_file, modify_model, expected_message):
    modify_model(model := make_backbone_model())
    with pytest.raises(ConfigError, match=expected_message):
        prepare_file(model)


@pytest.mark.parametrize("shape", [(1, 16, 16, 3), (1, 768), (1, 3, 5000, 5000)])
def test_wrong_input_shape_is_refused(prepare_file, shape):
    with pytest.raises(ConfigError, match="takes examples of shape"):
        prepare_file(make_backbone_model(shape))


@pytest.mark.parametrize("name", ["resnet18", "absent.onnx", "timm/../x"])
def test_unknown_backbone_name_is_refused(name):
    with pytest.raises(ConfigError, match="backbone"):
        prepare_job_backbone({"backbone": name})


@given(st.binary(max_size=200))
def test_arbitrary_bytes_are_refused(contents):
    with pytest.raises(ConfigError):
        validate_backbone(contents)


@pytest.mark.parametrize(
    ("shape", "opset", "image_size", "expected_side"),
    [
        ((1, 3, 16, 16), 11, None, 16),
        (("n", 3, "h", "w"), 18, 32, 32),
        (("n", 3, "h", "w"), 17, None, 128),
    ],
)
def test_converted_graph_has_the_backbone_interface(shape, opset, image_size, expected_side):
    graph = convert_onnx_model(make_backbone_model(shape, opset).SerializeToString(), image_size)
    assert validate_backbone(graph) == ((3, expected_side, expected_side), FEATURE_COUNT)
    kernel = onnx.numpy_helper.to_array(make_backbone_model().graph.initializer[0])
    white_grey_image = np.full((1, 1, 9, 7), 255, np.uint8)
    (features,) = FeatureExtractor(graph).encode_pixels(white_grey_image)
    assert features == pytest.approx(np.maximum(kernel.sum((1, 2, 3)), 0), rel=1e-3)


def test_interrupted_transfer_resumes_and_then_repeats_the_request(prepare_file, tmp_path):
    path = prepare_file(make_backbone_model(filter_count=6000))
    request, sent_byte_count = DescribeRequest(make_job(backbone=path.name)), 0
    for max_step_count in (2, 100):  # the server and the agent both restart in between
        sender, store = BackboneSender(lambda name: path), BackboneStore(tmp_path / "backbones")
        sender.record_request("d", request)
        message = sender.get_next_request("d", MISSING)
        for _ in range(max_step_count):
            if isinstance(message, BackboneChunk):
                sent_byte_count += len(message.data)
                message = sender.get_next_request("d", store.receive_chunk(message))
    assert message is request
    assert sent_byte_count == path.stat().st_size
    assert store.require_backbone(path.name).read_bytes() == path.read_bytes()
    assert sender.get_next_request("d", MISSING) is None  # no endless loop


def test_board_refuses_a_wrong_hash_a_wrong_graph_and_a_path(prepare_file, tmp_path):
    store, path = BackboneStore(tmp_path / "backbones"), prepare_file()
    with pytest.raises(MecflError, match="does not match its hash"):
        store.receive_chunk(BackboneChunk(path.name, 3, 0, b"abc"))
    add_external_data(model := onnx.load_from_string(read_backbone(path)))
    with pytest.raises(MecflError, match="external data"):
        send_file(store, store_backbone(model.SerializeToString()))
    with pytest.raises(MecflError, match="SHA256"):
        store.receive_chunk(BackboneChunk("../identity.json", 3, 0, b"abc"))
    assert list((tmp_path / "backbones").iterdir()) == []


@pytest.mark.parametrize("max_mib", [0, 0.0001])
def test_owner_can_refuse_or_cap_backbones(prepare_file, tmp_path, max_mib):
    store = BackboneStore(tmp_path / "backbones", lambda: OwnerPolicy(max_backbone_mib=max_mib))
    with pytest.raises(PolicyRefusalError, match="max_backbone_mib"):
        send_file(store, prepare_file())


def test_eviction_keeps_the_backbone_of_a_stored_model(prepare_file, tmp_path):
    (state := tmp_path / "state").mkdir()
    paths = [prepare_file(make_backbone_model(filter_count=count)) for count in range(1, 7)]
    header = paths[0].name.encode()
    (state / "personal.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    for path in paths:
        send_file(BackboneStore(state / "backbones"), path)
    stored_names = {path.name for path in (state / "backbones").iterdir()}
    assert len(stored_names) == 4
    assert {paths[0].name, paths[-1].name} <= stored_names


def test_each_image_is_decoded_once_across_restarts_and_a_torn_write(
    prepare_file, tmp_path, monkeypatch
):
    send_file(BackboneStore(directory := tmp_path / "backbones"), path := prepare_file())
    read = partial(read_dataset, write_colour_images(tmp_path / "images", 0, count_per_class=2))
    decoded_paths, encode_file = [], FeatureExtractor.encode_file

    def record_decoding(extractor, image_path):
        decoded_paths.append(image_path)
        return encode_file(extractor, image_path)

    def read_features():
        return BackboneStore(directory).read_features(path.name, read, ColumnSelection()).train.x

    monkeypatch.setattr(FeatureExtractor, "encode_file", record_decoding)
    features = read_features()
    assert features.shape == (6, FEATURE_COUNT)
    assert np.array_equal(read_features(), features)
    assert len(decoded_paths) == 6
    cache_path = (directory / path.name).with_suffix(".features")
    cache_path.write_bytes(cache_path.read_bytes()[:-30] + bytes(45))
    assert np.array_equal(read_features(), features)
    assert np.array_equal(read_features(), features)
    assert len(decoded_paths) == 7


def test_data_without_images_is_refused(prepare_file, tmp_path):
    send_file(store := BackboneStore(tmp_path / "backbones"), path := prepare_file())
    (table := tmp_path / "log.csv").write_text("a,y\n1,0\n2,1\n3,0\n")
    with pytest.raises(DataError, match="the data is a table"):
        store.read_features(path.name, partial(read_dataset, table), ColumnSelection("y"))


def test_features_that_survive_compaction_are_not_computed_again(tmp_path):
    computed_values = []

    def get_feature(cache, value):
        def compute_features():
            computed_values.append(value)
            return np.array([value], np.float32)

        return cache.get_features(bytes([value]), compute_features)[0]

    path = tmp_path / "cache"
    for value in range(10):
        get_feature(FeatureCache(path, 1), value)
    cache, full_size = FeatureCache(path, 1), path.stat().st_size
    assert [get_feature(cache, value) for value in (7, 2)] == [7, 2]
    cache.remove_unused()
    assert path.stat().st_size == full_size / 5
    for reader in (cache, FeatureCache(path, 1)):
        assert [get_feature(reader, value) for value in (2, 7)] == [2, 7]
    assert computed_values == list(range(10))


@pytest.mark.parametrize(
    ("name", "own_size", "expected"),
    [
        ("vit_small_patch14_dinov2.lvd142m", 518, 112),
        ("vit_base_patch16_384", 384, 128),
        ("vit_tiny_patch16_224", 224, None),
        ("swin_base_patch4_window12_384", 384, None),
    ],
)
def test_only_a_vit_with_a_large_input_gets_a_smaller_default_size(name, own_size, expected):
    assert choose_transformer_image_size(name, own_size) == expected
