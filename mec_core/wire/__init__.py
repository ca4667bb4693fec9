"""The wire protocol. `proto/` is its specification."""

PROTOCOL_VERSION = 3
CHUNK_BYTES = 1 << 19
RESUME_CHUNK_BYTES = 1 << 15  # the chunk size after a broken stream; smaller payloads restart
MAX_FRAME_BYTES = 16 << 20  # one chunk, plus the plan or summary of a very wide table
