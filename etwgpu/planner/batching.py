"""Moves each small kernel up to an earlier one that it can share a dispatch with."""

from collections.abc import Sequence

from etwgpu.shaders import siblings
from etwgpu.shaders.job import Kernel
from etwgpu.shaders.storage import Storage

# How many dispatches a kernel may pass. What it writes is alive for that much longer.
REACH = 16


def batches(kernels: Sequence[Kernel], status: Storage) -> list[list[Kernel]]:
    """The kernels in running order, with those of one dispatch together."""
    result: list[list[Kernel]] = []
    written: dict[Storage, int] = {}
    touched: dict[Storage, int] = {}
    for kernel in kernels:
        uses = [(s, writes) for s, writes in zip(kernel.storages, kernel.writes) if s is not status]
        after = max([len(result) - REACH, -1, *((touched if w else written).get(s, -1) for s, w in uses)])
        places = range(after + 1, len(result))
        place = next(
            (n for n in reversed(places) if siblings.fit_together([*result[n], kernel])), len(result)
        )
        result += [[]] * (place == len(result))
        result[place].append(kernel)
        for storage, writes in uses:
            touched[storage] = max(touched.get(storage, -1), place)
            written |= {storage: place} if writes else {}
    return result
