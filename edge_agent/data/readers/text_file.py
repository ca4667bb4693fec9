"""Reads a text file, compressed or not, in chunks of whole lines, from where it last stopped."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.raw_table import ReadPosition
from mec_core.errors import DataError

MAX_FILE_BYTES = 4 << 30
MAX_LINE_LENGTH = 1 << 20  # characters
MAX_RECORD_LINE_COUNT = 50  # a quoted cell may contain line breaks
CHUNK_LENGTH = 1 << 17  # characters

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
_ENCODING_SAMPLE_BYTES = 1 << 16
_OPENER_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class _ByteStream(io.RawIOBase):
    """The file's decompressed bytes. A compressed stream ends where it is damaged."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.is_damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.is_damaged else int(self._file.readinto1(buffer))
        except (EOFError, OSError, zlib.error, lzma.LZMAError):
            if isinstance(self._file, io.BufferedReader):
                raise
            self.is_damaged = True
            return 0

    def close(self) -> None:
        self._file.close()
        super().close()


class TextFile:
    """`position` and `unterminated_line` describe where `iter_chunks` has stopped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._check_size(path.stat().st_size)
        with io.BufferedReader(self._open_bytes()) as stream:
            sample = stream.read(_ENCODING_SAMPLE_BYTES)
        self._encoding = _detect_encoding(sample)
        self._hasher, self.position = xxhash.xxh3_64(), ReadPosition()
        self.unterminated_line = ""

    def read_head(self, line_count: int) -> list[str]:
        """Return the first lines, with their line terminators."""
        with self._open(self._open_bytes()) as stream:
            lines = (stream.readline(MAX_LINE_LENGTH) for _ in range(line_count))
            return [line for line in lines if line]

    def iter_chunks(self, start: ReadPosition, issues: IssueLog) -> Iterator[tuple[int, list[str]]]:
        """Yield the number of a chunk's first line, and its lines without terminators.

        Raise `ContentChangedError` first if the text before `start` is not what was read.
        """
        byte_stream, hasher = self._open_bytes(), xxhash.xxh3_64()
        self._hasher = hasher
        self.position = position = start.model_copy()
        with self._open(byte_stream) as stream:
            for offset in range(0, start.length, CHUNK_LENGTH):
                hasher.update(stream.read(min(CHUNK_LENGTH, start.length - offset)).encode())
            if start.length and hasher.hexdigest() != start.digest:
                raise ContentChangedError
            self.unterminated_line, is_at_end = "", False
            while not is_at_end:
                text, is_at_end = _read_chunk(stream)
                lines = text.split("\n")
                if is_at_end:
                    self.unterminated_line = lines.pop()
                    text = text[: len(text) - len(self.unterminated_line)]
                elif not lines[-1]:
                    lines.pop()
                hasher.update(text.encode())
                first_line_number = position.line_count + 1
                position.length, position.digest = position.length + len(text), hasher.hexdigest()
                position.line_count += text.count("\n")
                self._check_size(position.length)
                yield first_line_number, lines
        if byte_stream.is_damaged:
            issues.record_damage(position.line_count + 1, "begins a damaged compressed block")
            self.unterminated_line = ""

    def accept_unterminated_line(self) -> None:
        """Count it as read. If the logger goes on to end it, the rest is a line of its own."""
        self._hasher.update(self.unterminated_line.encode())
        self.position.length += len(self.unterminated_line)
        self.position.digest = self._hasher.hexdigest()

    def _open_bytes(self) -> _ByteStream:
        return _ByteStream(_OPENER_BY_SUFFIX.get(self._path.suffix.lower(), open)(self._path, "rb"))

    def _open(self, byte_stream: _ByteStream) -> io.TextIOWrapper:
        buffered = io.BufferedReader(byte_stream, CHUNK_LENGTH)
        return io.TextIOWrapper(buffered, self._encoding, errors="replace")

    def _check_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise DataError(
                f"{self._path} is over {MAX_FILE_BYTES >> 30} GiB; keep only recent rows"
            )


class ContentChangedError(Exception):
    """A file does not begin with the content that was read before."""


def _detect_encoding(sample: bytes) -> str:
    """The first line that is not ASCII decides, so that a damaged later one cannot."""
    first_byte = re.search(rb"[\x80-\xff]", sample)
    if not first_byte or not (line_end := re.search(rb"[\r\n]", sample[first_byte.end() :])):
        return "utf_8_sig"
    import charset_normalizer  # ASCII files save its 2 MiB

    end = first_byte.end() + line_end.start()
    sample = sample[: end + end % 2]  # UTF-16 needs an even length
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9)
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
    return "utf_8_sig" if encoding == "utf_8" else encoding


def _read_chunk(stream: io.TextIOWrapper) -> tuple[str, bool]:
    """Return text that ends with a line, unless that is too long, and whether the file ended."""
    text = stream.read(CHUNK_LENGTH)
    quote_count = text.count('"')
    for _ in range(MAX_RECORD_LINE_COUNT):
        text += (line := stream.readline(MAX_LINE_LENGTH))
        if not line.endswith("\n"):
            return text, len(line) < MAX_LINE_LENGTH
        if (quote_count := quote_count + line.count('"')) % 2 == 0:
            break
    return text, False
