"""Keeps the chatter of graphics libraries off the user's terminal while they start."""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def mesa() -> Iterator[None]:
    """Mesa prints errors about Wayland where this variable is missing."""
    missing = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if missing:
        os.environ["XDG_RUNTIME_DIR"] = "/tmp"
    try:
        yield
    finally:
        if missing:
            del os.environ["XDG_RUNTIME_DIR"]


@contextlib.contextmanager
def c_stderr() -> Iterator[None]:
    """Sends what C code prints on `stderr` to the debug log, where the C library is glibc.

    The file descriptor stays as it is, since other threads and their child processes write to it.
    """
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        yield
        return
    libc.tmpfile.restype = ctypes.c_void_p
    stderr = ctypes.c_void_p.in_dll(libc, "stderr")
    real = stderr.value
    # It is never closed: a library may have kept the pointer.
    scratch = ctypes.c_void_p(libc.tmpfile())
    try:
        stderr.value = scratch.value or real
        yield
    finally:
        stderr.value = real
    if scratch:
        libc.fflush(scratch)
        if text := os.pread(libc.fileno(scratch), 1 << 16, 0).decode(errors="replace"):
            logging.getLogger("etwgpu").debug(text.rstrip())
