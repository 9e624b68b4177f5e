"""Brings weights to the GPU. Threads fill one staging buffer while the GPU empties the other."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from etwgpu.runtime.gpu.copying import copy_parts
from etwgpu.runtime.gpu.driver import Bytes, Commands, Driver, GPUBuffer, Usage

# A chunk passes through a core's cache on its way from the file to the staging buffer.
CHUNK_BYTES = 1 << 20
STAGING_BYTES = 8 << 20
STAGING_BUFFERS = 2

# Gives the bytes from a start to a stop, or as many as there are. Any thread may call it.
Reader: TypeAlias = Callable[[int, int], memoryview]


class Upload(NamedTuple):
    """`nbytes` from `start` on go to the beginning of `target`."""

    read: Reader
    start: int
    nbytes: int
    target: GPUBuffer


class _Chunk(NamedTuple):
    upload: Upload
    # In the target, and in the staging buffer.
    offset: int
    staged_at: int
    nbytes: int

    @property
    def padded(self) -> int:
        return self.nbytes + -self.nbytes % 4

    def stage(self, staged: Bytes) -> None:
        start = self.upload.start + self.offset
        data = np.frombuffer(self.upload.read(start, start + self.nbytes), np.uint8)
        place = staged[self.staged_at :][: self.padded]
        place[: data.size] = data
        place[data.size :] = 0


class Uploader:
    """It holds its staging buffers until it is dropped, and must be dropped after a failure."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._used: deque[GPUBuffer] = deque()

    def send(self, uploads: Iterable[Upload]) -> None:
        """Submits the copies, and does not wait for the last."""
        driver = self._driver
        for chunks in _batches(uploads):
            nbytes = chunks[-1].staged_at + chunks[-1].padded
            staging = self._staging(nbytes)
            driver.map(staging)
            driver.wait(staging)
            driver.fill(staging, nbytes, partial(_stage_all, chunks, staging))
            driver.unmap(staging)
            copies = [(staging, c.staged_at, c.upload.target, c.offset, c.padded) for c in chunks]
            driver.run(Commands(copies))
            self._used.append(staging)

    def _staging(self, nbytes: int) -> GPUBuffer:
        if len(self._used) == STAGING_BUFFERS and (oldest := self._used.popleft()).size >= nbytes:
            return oldest
        return self._driver.buffer(nbytes, Usage.UPLOAD)


def _batches(uploads: Iterable[Upload]) -> Iterator[list[_Chunk]]:
    """All but the last fill a staging buffer exactly."""
    batch: list[_Chunk] = []
    staged = 0
    for upload in uploads:
        offset = 0
        while offset < upload.nbytes:
            nbytes = min(upload.nbytes - offset, CHUNK_BYTES, STAGING_BYTES - staged)
            batch.append(_Chunk(upload, offset, staged, nbytes))
            offset += nbytes
            staged += batch[-1].padded
            if staged == STAGING_BYTES:
                yield batch
                batch = []
                staged = 0
    if batch:
        yield batch


def _stage_all(chunks: Sequence[_Chunk], staging: GPUBuffer, staged: Bytes) -> None:
    copy_parts(lambda chunk: chunk.stage(staged), chunks, staged.size, staging)
