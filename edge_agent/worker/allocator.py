"""Makes glibc's allocator reuse the memory of a large model's copies from round to round."""

import ctypes

# glibc returns a larger block to the kernel when it is freed, so the next round faults it in again.
MAX_REUSED_BLOCK_BYTES = 32 << 20
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
RETAINED_BYTES = 1 << 30


def configure_allocator(weight_count: int) -> None:
    """Keep freed memory from now on, if a model of `weight_count` float32 values needs that.

    It is not the default, because it raises the peak memory of reading a table by a quarter.
    """
    if 4 * weight_count > MAX_REUSED_BLOCK_BYTES:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, RETAINED_BYTES)
