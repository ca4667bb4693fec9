"""Decodes image files to arrays of one shape, without losing their range or their transparency."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from edge_agent.data.readers.deep_images import read_deep_channels
from edge_agent.data.spill_buffer import SpillBuffer, require_spill_space
from edge_agent.errors import make_unreadable_file_error
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

MAX_PIXEL_COUNT = 64_000_000
MAX_DEEP_VALUE = 65535 / 256
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none runs a subprocess
BACKGROUND_COLOUR = (128, 128, 128, 255)  # grey, on which both black and white content shows


def decode_images(paths: Sequence[Path | str], shape: tuple[int, ...]) -> Array:
    """Return the pixels as float32. Raise `DataError` if any file is unreadable."""
    require_spill_space(Path(paths[0]).parent, 4 * len(paths) * int(np.prod(shape)))
    buffer = SpillBuffer()
    for path in paths:
        buffer.write(decode_image(path, shape).astype(np.float32).tobytes())
    return buffer.to_array(np.float32).reshape(-1, *shape)


def decode_image(path: Path | str, shape: tuple[int, ...]) -> Array:
    """Apply the EXIF orientation and resize to `shape`, channels first.

    The result is uint8 for an 8-bit image, and otherwise float32. Integers of more bits are divided
    by 256, so that a 16-bit image has the range of an 8-bit one. Floats keep their values.
    """
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise DataError(f"the model takes arrays of shape {shape}, not images; give it an .npz")
    channel_count, height, width = shape
    with open_image(path) as image:
        draft_size = 2 * max(height, width)
        image.draft(None, (draft_size, draft_size))  # JPEG decodes faster at a low scale
        if (planes := _read_deep_planes(path, image)) is not None:
            resized = [
                np.asarray(
                    Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)
                )
                for plane in planes
            ]
            if len(resized) > channel_count:
                resized = [np.average(resized, 0, weights=(0.299, 0.587, 0.114))]
            return np.broadcast_to(np.array(resized, np.float32), shape)
        ImageOps.exif_transpose(image, in_place=True)
        opaque: Image.Image = image
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, BACKGROUND_COLOUR)
            opaque = Image.alpha_composite(background, image.convert("RGBA"))
        converted = opaque.convert("L" if channel_count == 1 else "RGB")
        pixels = np.asarray(converted.resize((width, height), Image.Resampling.BILINEAR))
        return np.atleast_3d(pixels).transpose(2, 0, 1)


def _read_deep_planes(path: Path | str, image: ImageFile.ImageFile) -> list[Array] | None:
    """Return each channel as float32, or None if the image has 8 bits per channel."""
    if (pixels := read_deep_channels(image, partial(open_image, path))) is not None:
        if pixels.shape[2] % 2 == 0:
            alpha = pixels[..., -1:] / MAX_DEEP_VALUE
            pixels = alpha * pixels[..., :-1] + (1 - alpha) * BACKGROUND_COLOUR[0]
        return [np.ascontiguousarray(plane) for plane in pixels.transpose(2, 0, 1)]
    if image.mode[0] not in "IF":
        return None
    plane = np.array(ImageOps.exif_transpose(image), np.float32)
    if not (is_valid := np.abs(plane) < 1e30).all():  # depth cameras write NaN for no reading
        plane[~is_valid] = plane[is_valid].mean() if is_valid.any() else 0
    return [plane if image.mode == "F" else plane / 256]


@contextmanager
def open_image(path: Path | str) -> Iterator[ImageFile.ImageFile]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid EXIF, and sizes over MAX_PIXEL_COUNT
            with Image.open(path, formats=IMAGE_FORMATS) as image:
                if image.width * image.height > MAX_PIXEL_COUNT:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise DataError(
            f"{path} has over {MAX_PIXEL_COUNT:,} pixels; resize or remove it"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise make_unreadable_file_error(Path(path), error, "replace or remove it") from None
