"""The folder for what etwgpu can make again, and the one way in which any file is written."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Of one folder. Those used longest ago go first.
MAX_ENTRIES = 1024


def cache_dir() -> Path | None:
    """`ETWGPU_CACHE`, which is "off" for nowhere, or by default a place in the system's cache folder."""
    if chosen := os.environ.get("ETWGPU_CACHE"):
        return None if chosen in ("off", "0") else Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(
        base or os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache"), "etwgpu"
    )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, and otherwise leaves nothing behind."""
    partial = path.parent / f".{os.urandom(16).hex()}.partial"
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def load(path: Path) -> bytes:
    """An entry's content. It then counts as new."""
    content = path.read_bytes()
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def save(path: Path, content: bytes) -> None:
    """Writes an entry, and evicts old ones beside it."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with replacing(path) as file:
        file.write(content)
    entries = list(path.parent.iterdir())
    if len(entries) > MAX_ENTRIES:
        # Another process may be evicting too.
        with contextlib.suppress(FileNotFoundError):
            for old in sorted(entries, key=lambda entry: entry.stat().st_mtime)[:-MAX_ENTRIES]:
                old.unlink()
