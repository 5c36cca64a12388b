"""Keeps a long run from growing."""

import ctypes
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def release_freed_memory() -> None:
    """glibc keeps freed blocks between those in use, where a scan's large arrays do not fit."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
