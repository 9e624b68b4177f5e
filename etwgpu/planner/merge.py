"""Moves each small kernel up to an earlier one that it can share a dispatch with."""

from collections import defaultdict
from collections.abc import Sequence

from etwgpu.ir.sym import Size
from etwgpu.shaders import siblings
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.wgsl.storage import Storage

# How many dispatches a kernel may pass. What it writes is alive for that much longer.
REACH = 16


def merge_independent(kernels: Sequence[Kernel], status: Storage) -> list[tuple[Kernel, list[Kernel]]]:
    """The kernel of each dispatch in running order, with those that it is made of."""
    shared = _dispatches(kernels, status)
    return [(parts[0] if len(parts) == 1 else siblings.merged(parts, status), parts) for parts in shared]


def stays_alone(kernel: Kernel) -> bool:
    return siblings.stays_alone(kernel)


def _dispatches(kernels: Sequence[Kernel], status: Storage) -> list[list[Kernel]]:
    """The kernels in running order, with those of one dispatch together."""
    result: list[list[Kernel]] = []
    # For each storage, the dispatches that use it: whether they write, and at which sizes they run.
    users: dict[Storage, list[tuple[int, bool, Size]]] = defaultdict(list)
    for kernel in kernels:
        uses = [(s, writes) for s, writes in zip(kernel.storages, kernel.writes) if s is not status]
        when = kernel.routine.when
        after = max(len(result) - REACH, -1)
        for storage, writes in uses:
            users[storage] = [user for user in users[storage] if user[0] > len(result) - REACH]
            for place, wrote, theirs in users[storage]:
                # Of the routes that write one tensor, a call takes only one.
                other_route = writes and wrote and 1 not in (when, theirs) and when != theirs
                if (writes or wrote) and not other_route:
                    after = max(after, place)
        places = range(after + 1, len(result))
        # Close by, the earliest lets its readers move up too. Further off, the latest holds least memory.
        ranked = places if len(places) <= 2 else reversed(places)
        place = next((n for n in ranked if siblings.fit_together([*result[n], kernel])), len(result))
        if place == len(result):
            result.append([])
        result[place].append(kernel)
        for storage, writes in uses:
            users[storage].append((place, writes, when))
    return result
