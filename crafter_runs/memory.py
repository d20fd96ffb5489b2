"""The allocator setting for training."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_MAX = -4


def reuse_freed_memory() -> None:
    """Stop glibc from returning blocks over 32 MB to the kernel. Their page faults take 30 % of the trunk's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
