"""Copies to and from mapped buffers."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

# One core cannot fill the bus. Below this many bytes, waking another costs more than it saves.
BYTES_PER_THREAD = 1 << 20
COPY_THREADS = max(min((os.cpu_count() or 1) // 2, 8), 1)

T = TypeVar("T")

_copiers = ThreadPoolExecutor(COPY_THREADS, "etwgpu-copy")


def copy_bytes(target: NDArray[np.uint8], source: NDArray[np.uint8], owner: object) -> None:
    """`owner` is as in `copy_parts`."""
    if source.size < 2 * BYTES_PER_THREAD:
        target[:] = source
        return
    step = (source.size // _threads(source.size) | 4095) + 1

    def copy(start: int) -> None:
        target[start : start + step] = source[start : start + step]

    copy_parts(copy, range(0, source.size, step), source.size, owner)


def copy_parts(copy: Callable[[T], None], parts: Iterable[T], nbytes: int, owner: object) -> None:
    """Shares out the parts of a copy of `nbytes`, among as many threads as pay.

    `owner` keeps the mapped memory alive for threads that outlast a Ctrl-C or a failure.
    """
    waiting = iter(parts)

    def work(owner: object) -> None:
        for part in waiting:
            copy(part)

    others = [_copiers.submit(work, owner) for _ in range(_threads(nbytes) - 1)]
    work(owner)
    for other in others:
        other.result()


def _threads(nbytes: int) -> int:
    return min(nbytes // BYTES_PER_THREAD, COPY_THREADS)
