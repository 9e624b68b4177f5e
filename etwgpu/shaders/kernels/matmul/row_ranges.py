"""Which tile serves which live row counts. Each route is a shader to compile, so they are few."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from etwgpu.shaders.kernels.matmul.tiled import AnyTile
from etwgpu.shaders.kernels.matmul.tiles import Product

# Takes the bytes that partial sums may fill, and a product. Gives tiles, each with its modelled time.
Candidates: TypeAlias = Callable[[int, Product], Mapping[AnyTile, float]]

# How much longer than the best tile a route may take, as a share. At row counts further from the typical
# one, a short kernel may lose more: a step for each doubling, up to a share and a number of cycles.
SLACK = 0.04
SLACK_STEP = 0.08
MAX_SLACK = 0.2
MAX_CYCLES = 10_000
# How many tiles the tuner tries.
RIVALS = 8


class RowRange(NamedTuple):
    # The row counts at which it was chosen.
    name: str
    # The largest row count that it serves.
    ceiling: int
    # The most promising first.
    tiles: list[AnyTile]


def cover(
    candidates: Candidates, split_k_bytes: int, typical: Product, floor: int, most: int
) -> list[RowRange]:
    """Routes for row counts above `floor` and up to `most`, judged at the doublings of the typical one."""
    if floor >= most:
        return []
    # Half counts as typical too: torch.export needs an example of two where the size is usually one.
    doublings = {int(typical.m * 2.0**power): max(power, -1 - power) for power in range(-6, 10)}
    samples = {m: far for m, far in doublings.items() if floor < m <= most and (m >= 8 or m == typical.m)}
    samples = samples or {min(most, floor + 28): 0}
    # The other tensors grow with the rows, and so may the partial sums.
    times = {
        m: candidates(split_k_bytes * max(m, typical.m) // typical.m, replace(typical, m=m)) for m in samples
    }
    runs: list[tuple[list[int], set[AnyTile]]] = []
    for m, far in samples.items():
        best = min(times[m].values())
        limit = best + max(best * SLACK, min(best * min(SLACK_STEP * far, MAX_SLACK), MAX_CYCLES))
        good = {tile for tile, time in times[m].items() if time <= limit}
        if runs and runs[-1][1] & good:
            runs[-1] = [*runs[-1][0], m], runs[-1][1] & good
        else:
            runs.append(([m], good))
    routes = []
    for counts, good in runs:
        ranked = sorted(
            times[counts[-1]], key=lambda t: (t not in good, sum(times[m].get(t, math.inf) for m in counts))
        )
        ceiling = most if counts is runs[-1][0] else int(counts[-1] * math.sqrt(2))
        routes.append(RowRange("/".join(map(str, counts)), ceiling, ranked[:RIVALS]))
    return routes
