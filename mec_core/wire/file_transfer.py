"""Files as streams of `Chunk` messages."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from mec_core.errors import MecflError
from mec_core.wire import CHUNK_BYTES
from mec_core.wire.v1.operator_pb2 import Chunk

MAX_FILE_BYTES = 5 << 30  # the largest model plus its momentum


def read_chunks(file: BinaryIO) -> Iterator[Chunk]:
    """Yield the contents of `file`, and then close it."""
    with file:
        while data := file.read(CHUNK_BYTES):
            yield Chunk(data=data)


def write_chunks(chunks: Iterable[Chunk], path: Path) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk.data)
            if file.tell() > MAX_FILE_BYTES:
                raise MecflError(
                    f"the file exceeds the limit of {MAX_FILE_BYTES >> 30} GiB for a model; "
                    "check its name"
                )
