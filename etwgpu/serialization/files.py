"""Writing a model's file, and reading one that someone else may change meanwhile."""

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from etwgpu import cache
from etwgpu.errors import Error, FormatError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. Programs that have the old one keep it."""
    try:
        with cache.replacing(Path(path)) as file:
            yield file
    except OSError as error:
        reason = error.strerror or str(error)
        # Access denied, a sharing violation and a mapped section, on renaming the complete file.
        if getattr(error, "winerror", None) in (5, 32, 1224) and error.filename2:
            reason += ". Windows cannot replace a file that is in use: close the programs that loaded it"
        raise Error(f"Cannot write {Path(path)}: {reason}.") from error


class MappedFile:
    """`view` maps the file, to parse it at once. What is needed later must come through `copy`.

    A mapping shows whatever the file holds by then, and touching a part that was cut off kills the
    process.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._seeking = threading.Lock()
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._opened = os.fstat(self._file.fileno())
            empty = self._opened.st_size == 0
            self.view = memoryview(
                b"" if empty else mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            )
        except (OSError, ValueError) as error:
            raise FormatError(getattr(error, "strerror", None) or str(error)) from error
        self._address = _address(self.view)

    def close(self) -> None:
        """The mapping ends once the parts of `view` are dropped or released too."""
        self.view = memoryview(b"")
        self._file.close()

    def holds(self, part: memoryview) -> bool:
        return 0 <= _address(part) - self._address < self.view.nbytes

    def copy(self, part: memoryview) -> memoryview:
        """The bytes that a part of `view` had when the file was opened."""
        offset = _address(part) - self._address
        out = np.empty(part.nbytes, np.uint8).data
        done = 0
        try:
            while done < len(out) and (count := self._read(out[done:], offset + done)):
                done += count
            # A write changes the file's times before its bytes, so this has to come last.
            intact = done == len(out) and not self.changed()
        except OSError as error:
            raise FormatError(
                f"{self.path} can no longer be read: {error.strerror}. Load it again."
            ) from error
        if not intact:
            raise FormatError(f"{self.path} was overwritten after it was loaded. Load it again.")
        return out

    def _read(self, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out[: 1 << 30]], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(out) or 0

    def changed(self) -> bool:
        """Whether its bytes may differ. Moving, replacing or deleting a file leaves them as they were."""
        then = self._opened
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        if now.st_ctime_ns == then.st_ctime_ns or _attributes(now) != _attributes(then):
            return False
        # Unless it was moved, someone has written it and put the old time back.
        try:
            return os.path.samestat(os.stat(self.path), now)
        except OSError:
            return False


def _address(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
