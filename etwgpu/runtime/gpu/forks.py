"""Keeps a forked child away from the graphics driver, whose threads it does not have."""

import ctypes
import os
import sys
from collections.abc import Callable

from etwgpu.errors import DeviceError

_forked = False
_children = 0


def in_child(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def watch() -> None:
    """Call this before the driver is loaded."""
    in_child(_mark)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_parent=_count)


def count() -> int:
    """Changes whenever this process forks."""
    return _children


def _count() -> None:
    global _children
    _children += 1


def _mark() -> None:
    global _forked
    _forked = True


def refuse_in_child() -> None:
    if _forked:
        raise DeviceError(
            "The GPU cannot be used in a process forked from one that had opened it. "
            "Start workers with multiprocessing's 'spawn' method, or fork before the first load."
        )


def skip_exit_handlers_in_child() -> None:
    """NVIDIA's driver has a handler for C's `exit` that spins or crashes in a forked child.

    Handlers run last first, so two newer ones flush C's streams and leave before it. Python has shut
    down by then, and has run its own `atexit` functions.
    """
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "on_exit"):
        return
    # Looking a symbol up takes a lock that another thread may hold at the fork.
    on_exit, at_exit, leave, flush = (libc[name] for name in ("on_exit", "__cxa_atexit", "_exit", "fflush"))

    def register() -> None:
        on_exit(leave, None)
        at_exit(flush, None, None)

    in_child(register)
