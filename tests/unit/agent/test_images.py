import struct
import zlib
from functools import partial

import numpy as np
import pytest
from PIL import Image
from support.factories import make_job, train_job

from edge_agent.data.readers import images
from edge_agent.data.readers.image_decoding import decode_image
from edge_agent.data.readers.registry import DatasetSource, read_dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.training.file_backed_learner import FileBackedLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.errors import DataError
from mecfl.simulator.fleet import SimulatedFleet

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
EXIF_ORIENTATION_TAG = 0x0112


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_exif_orientation_is_applied_and_skipped_files_are_reported(tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    save_image(tmp_path / "cat/a.png", Image.fromarray(PIXELS))
    save_image(tmp_path / "dog/b.PNG", Image.fromarray(np.rot90(PIXELS)), exif=exif)
    (tmp_path / "dog/Thumbs.db").write_text("")
    (tmp_path / "dog/._b.png").write_text("")
    splits = read_dataset(tmp_path)
    assert splits.train.y.tolist() == ["cat", "dog"]
    assert (splits.train.x == PIXELS.transpose(2, 0, 1)).all()
    assert splits.notes[-1].endswith("skipped dog/Thumbs.db")


def test_mixed_sizes_and_bit_depths_decode_to_one_shape(tmp_path):
    save_image(tmp_path / "train/a/1.png", Image.new("L", (300, 20), 128))
    save_image(tmp_path / "train/b/1.png", Image.new("RGBA", (5, 9), (128, 128, 128, 255)))
    save_image(tmp_path / "test/a/1.png", Image.fromarray(np.full((7, 7), 128 << 8, np.uint16)))
    splits = read_dataset(tmp_path)
    assert splits.train.x.shape == (2, 3, 64, 64)
    assert (splits.train.x == 128).all() and (splits.test.x == 128).all()
    assert read_dataset(tmp_path, ColumnSelection(image_size=10)).test.x.shape == (1, 3, 10, 10)


def test_a_device_decodes_its_images_at_the_majority_shape(tmp_path):
    handlers = {}
    for name, mode, size in [("a", "RGB", 8), ("b", "RGB", 8), ("c", "L", 20)]:
        save_image(tmp_path / name / name / "1.png", Image.new(mode, (size, size), "grey"))
        learner = FileBackedLearner(name, tmp_path / name, ColumnSelection())
        handlers[name] = RequestHandler(name, learner)
    checkpoint = train_job(make_job(model="logistic"), SimulatedFleet(handlers))
    assert checkpoint.plan.data.shape == (3, 8, 8)
    assert set(checkpoint.report.verdicts) == {"a", "b", "c"}


def test_a_truncated_image_and_a_decompression_bomb_are_skipped(tmp_path):
    save_image(path := tmp_path / "cat/a.png", Image.fromarray(PIXELS))
    png = path.read_bytes()
    path.write_bytes(png[:80])
    with pytest.raises(DataError, match=r"cat/a\.png cannot be read"):
        read_dataset(tmp_path)
    (tmp_path / "cat/valid.png").write_bytes(png)
    for size in (9000, 60_000):
        header = b"IHDR" + struct.pack(">II", size, size) + png[24:29]
        bomb = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
        (tmp_path / f"cat/{size}.png").write_bytes(bomb)
    splits = read_dataset(tmp_path)
    assert (len(splits.train), splits.skipped_count) == (1, 3)
    assert "cat/9000.png has over 64,000,000 pixels" in "".join(splits.notes)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("alpha.png", np.dstack([np.zeros((6, 8, 3), np.uint8), PIXELS[..., 0]])),
        ("thermal.png", 29_440 + PIXELS[..., 0].astype(np.uint16)),
        ("wide.tiff", PIXELS[..., 0].astype(np.int32) << 20),
        ("float.tiff", PIXELS[..., 0].astype(np.float32) / 255),
    ],
)
def test_transparent_and_deep_images_keep_their_content(tmp_path, name, pixels):
    save_image(tmp_path / "a" / name, Image.fromarray(pixels))
    decoded = read_dataset(tmp_path).train.x[0, 0]
    assert abs(np.corrcoef(decoded.ravel(), PIXELS[..., 0].ravel())[0, 1]) > 0.999


def encode_deep_png(samples):
    def make_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.tobytes() for row in samples.astype(">u2"))
    colour_type = {2: 4, 3: 2, 4: 6}[samples.shape[2]]
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 6, 16, colour_type, 0, 0, 0)
    chunks = map(make_chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_deep_tiff(samples, order="<", is_compressed=False, alpha_type=2):
    data = samples.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: 8, 257: 6, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 200}
    tags |= {277: samples.shape[2], 278: 6, 279: len(data)}
    tags |= {338: alpha_type} if samples.shape[2] == 4 else {}
    entries = (struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = struct.pack(f"{order}2sHIH", b"II" if order == "<" else b"MM", 42, 8, len(tags))
    return (header + b"".join(entries)).ljust(200, b"\0") + data


def encode_deep_ppm(samples):
    return b"P6 8 6 65535\n" + samples.astype(">u2").tobytes()


@pytest.mark.parametrize(
    ("name", "encode", "channel_count", "has_alpha"),
    [
        ("1.png", encode_deep_png, 3, False),
        ("1.png", encode_deep_png, 3, True),
        ("1.png", encode_deep_png, 1, True),
        ("1.ppm", encode_deep_ppm, 3, False),
        ("1.tif", encode_deep_tiff, 3, False),
        ("1.tif", partial(encode_deep_tiff, order=">"), 3, True),
        ("1.tif", partial(encode_deep_tiff, is_compressed=True), 3, True),
        ("1.tif", partial(encode_deep_tiff, order=">", is_compressed=True), 3, False),
    ],
)
def test_a_16_bit_image_keeps_its_low_bytes(tmp_path, name, encode, channel_count, has_alpha):
    samples = 30_000 + 4 * PIXELS[..., :channel_count].astype(int)
    expected = samples / 256
    if has_alpha:
        samples = np.dstack([samples, np.full((6, 8), 65535)])
        samples[0, 0, -1], expected[0, 0] = 0, 128
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / name).write_bytes(encode(samples))
    assert (read_dataset(tmp_path).train.x[0] == expected.transpose(2, 0, 1)).all()


def test_a_16_bit_layout_whose_low_bytes_would_be_lost_is_refused(tmp_path):
    (tmp_path / "1.tif").write_bytes(encode_deep_tiff(np.ones((6, 8, 4)), alpha_type=1))
    with pytest.raises(DataError, match="save it as a 16-bit PNG"):
        decode_image(tmp_path / "1.tif", (3, 6, 8))


def test_each_image_is_decoded_once_across_changes_and_restarts(tmp_path, monkeypatch):
    decoded_paths, directory, cache = [], tmp_path / "images", tmp_path / "cache"
    monkeypatch.setattr(
        images, "decode_image", lambda p, shape: decoded_paths.append(p) or decode_image(p, shape)
    )

    def add_image(value):
        save_image(directory / f"c{value % 2}/day/{value}.png", Image.new("L", (4, 4), value))

    def read_values():
        dataset = source.read(ColumnSelection()).train
        assert [f"c{value % 2}" for value in dataset.x[:, 0, 0, 0]] == dataset.y.tolist()
        return sorted(dataset.x[:, 0, 0, 0])

    source = DatasetSource(directory, cache)
    for value in range(12):  # a ring buffer of four images
        add_image(value)
        (directory / f"c{value % 2}/day/{value - 4}.png").unlink(missing_ok=True)
        if value % 5 == 0:
            source.close()
            source = DatasetSource(directory, cache)
        assert read_values() == list(range(max(0, value - 3), value + 1))
    assert len(decoded_paths) == 12
    (cache_path,) = cache.iterdir()
    assert cache_path.stat().st_size <= 4 * (24 + 16)

    source.close()
    cache_path.write_bytes(cache_path.read_bytes()[:-10] + bytes(13))  # torn by a power cut
    source = DatasetSource(directory, cache)
    assert read_values() == [8, 9, 10, 11] and len(decoded_paths) == 13
