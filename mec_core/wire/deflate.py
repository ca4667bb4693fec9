"""Lossless compression of a quantised payload, for slow links.

Small levels are much more frequent than large ones, so a Huffman code saves about a third of an
int4 payload. Such bytes have no repeats, so DEFLATE's search for them is turned off.
"""

import zlib
from collections.abc import Iterator

from mec_core.errors import ProtocolError
from mec_core.wire import CHUNK_BYTES

_RAW_FORMAT = -zlib.MAX_WBITS  # no header or checksum


def deflate_payload(payload: memoryview) -> bytes:
    compressor = zlib.compressobj(wbits=_RAW_FORMAT, strategy=zlib.Z_HUFFMAN_ONLY)
    return compressor.compress(payload) + compressor.flush()


class PayloadInflater:
    def __init__(self) -> None:
        self._decompressor = zlib.decompressobj(_RAW_FORMAT)

    def iter_pieces(self, chunk: bytes) -> Iterator[bytes]:
        """Yield what the payload's next `chunk` decompresses to, in pieces of bounded length."""
        try:
            while piece := self._decompressor.decompress(chunk, CHUNK_BYTES):
                yield piece
                chunk = self._decompressor.unconsumed_tail
        except zlib.error as error:
            raise ProtocolError(f"the payload is not valid DEFLATE data ({error})") from None
