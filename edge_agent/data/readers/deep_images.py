"""Recovers the low bytes of 16-bit images with several channels, which Pillow discards."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
from PIL import ImageFile, ImageOps

from mec_core.tensors.weights import Array

_TIFF_BITS_PER_SAMPLE, _TIFF_PLANAR_CONFIGURATION = 258, 284
_DEEP_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")

ImageOpener: TypeAlias = Callable[[], AbstractContextManager[ImageFile.ImageFile]]


def read_deep_channels(image: ImageFile.ImageFile, reopen: ImageOpener) -> Array | None:
    """Return the samples divided by 256, with shape (height, width, channels), or else None.

    A second or a fourth channel is alpha. `image` must not be loaded yet. Raises `ValueError` for
    a layout whose low bytes cannot be read.
    """
    if not image.tile or image.mode[0] in "IF":
        return None
    codec_name, _, _, tile_arguments = image.tile[0]
    arguments: tuple[Any, ...] = (
        tile_arguments if isinstance(tile_arguments, tuple) else (tile_arguments,)
    )
    tiff_tags = getattr(image, "tag_v2", {})

    def read_bytes(raw_mode: str) -> Array:
        with reopen() as copy:
            copy.tile = [_replace_raw_mode(tile, raw_mode) for tile in copy.tile]
            return np.asarray(ImageOps.exif_transpose(copy), np.float32)

    if arguments[0] == "LA;16B":  # its four bytes fit in the channels of an 8-bit RGBA image
        pixel_bytes = read_bytes("RGBA")
        return _combine_bytes(pixel_bytes[..., ::2], pixel_bytes[..., 1::2])
    if codec_name == "ppm" and (max_value := arguments[1]) > 255:
        return _combine_bytes(read_bytes("RGB;16B"), read_bytes("RGB;16L"), 65535 / max_value)
    match = _DEEP_RAW_MODE.fullmatch(str(arguments[0]))
    if match and tiff_tags.get(_TIFF_PLANAR_CONFIGURATION, 1) == 1:
        # With the byte order reversed, Pillow keeps the low bytes in place of the high ones.
        is_little_endian = match[2] == "L" or (match[2] == "N" and sys.byteorder == "little")
        low_bytes = read_bytes(match[1] + ("B" if is_little_endian else "L"))
        return _combine_bytes(read_bytes(match[0]), low_bytes)
    is_deep_text_ppm = codec_name == "ppm_plain" and image.mode == "RGB" and arguments[1] > 255
    if is_deep_text_ppm or np.max(tiff_tags.get(_TIFF_BITS_PER_SAMPLE, 8)) > 8:
        raise ValueError("its 16-bit layout is unsupported; save it as a 16-bit PNG")
    return None


def _combine_bytes(high_bytes: Array, low_bytes: Array, factor: float = 1) -> Array:
    return np.asarray((high_bytes + low_bytes / 256) * factor)


def _replace_raw_mode(tile: ImageFile._Tile, raw_mode: str) -> ImageFile._Tile:
    if tile.codec_name == "ppm":
        return tile._replace(codec_name="raw", args=raw_mode)
    other_arguments = tile.args[1:] if isinstance(tile.args, tuple) else ()
    return tile._replace(args=(raw_mode, *other_arguments))
