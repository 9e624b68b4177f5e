"""Large results that the GPU writes straight into the caller's array, which spares the host a copy."""

import weakref
from dataclasses import dataclass

import numpy as np

from etwgpu.runtime.gpu import forks
from etwgpu.runtime.gpu.driver import Bytes, Driver, GPUBuffer
from etwgpu.runtime.player.transfers import roomy

# A smaller result is copied as quickly. The system cannot page these blocks out, so they are bounded.
LEAST_BYTES = 1 << 20
MOST_BYTES = 256 << 20
MAX_BLOCKS = 8


@dataclass
class _Block:
    buffer: GPUBuffer
    memory: memoryview
    # Every view of a result keeps this array alive.
    loan: weakref.ref[Bytes] | None = None

    @property
    def is_free(self) -> bool:
        return self.loan is None or self.loan() is None


class Loans:
    """Blocks of memory that the host and the GPU share. One is used again once its result is dropped."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._blocks: list[_Block] = []
        self._forks = forks.count()

    def take(self, nbytes: int, recurs: bool) -> tuple[GPUBuffer, Bytes] | None:
        """A buffer and the array that it is. A new block costs several copies, so its size must recur."""
        if not LEAST_BYTES <= nbytes <= MOST_BYTES:
            return None
        if self._forks != forks.count():
            # After a fork, a page that the host writes may no longer be the one that the GPU sees.
            self.clear()
        fitting = (b for b in self._blocks if b.is_free and nbytes <= b.buffer.size <= 2 * nbytes)
        block = next(fitting, None) or (self._add(nbytes) if recurs else None)
        if block is None:
            return None
        array = np.frombuffer(block.memory, np.uint8, nbytes)
        block.loan = weakref.ref(array)
        return block.buffer, array

    def clear(self) -> None:
        """Results stay valid."""
        self._blocks = []
        self._forks = forks.count()

    def _has_room(self, nbytes: int) -> bool:
        held = sum(block.buffer.size for block in self._blocks)
        return len(self._blocks) < MAX_BLOCKS and held + nbytes <= MOST_BYTES

    def _add(self, nbytes: int) -> _Block | None:
        if not self._has_room(nbytes):
            self._blocks = [block for block in self._blocks if not block.is_free]
        if not self._has_room(nbytes):
            return None
        if (shared := self._driver.shared(roomy(nbytes))) is None:
            return None
        self._blocks.append(_Block(*shared))
        return self._blocks[-1]
