"""Copies to and from mapped buffers."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

# One core cannot fill the bus. Below this many bytes, waking another costs more than it saves.
BYTES_PER_THREAD = 1 << 20
COPY_THREADS = min((os.cpu_count() or 1) // 2, 8)

_copiers = ThreadPoolExecutor(max(COPY_THREADS, 1), "etwgpu-copy")


def copy_bytes(target: NDArray[np.uint8], source: NDArray[np.uint8], owner: object) -> None:
    """`owner` keeps the mapped memory alive for threads that outlast a Ctrl-C."""
    if source.size < 2 * BYTES_PER_THREAD or COPY_THREADS < 2:
        target[:] = source
        return
    threads = min(source.size // BYTES_PER_THREAD, COPY_THREADS)
    step = (source.size // threads | 4095) + 1

    def part(start: int, owner: object) -> None:
        target[start : start + step] = source[start : start + step]

    others = [_copiers.submit(part, start, owner) for start in range(step, source.size, step)]
    part(0, owner)
    for other in others:
        other.result()
