"""Keeps on disk what Dawn makes of a shader: its reflection, its translation and the driver's binary."""

import contextlib
import ctypes
import hashlib
import struct
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from etwgpu.cache import cache_dir, load, save
from etwgpu.plan.plan import Shader
from etwgpu.runtime.gpu import dawn_h
from etwgpu.runtime.gpu import webgpu_h as h

# Before each blob in a file: the digest of its key, and its size.
_HEADER = struct.Struct("<32sQ")


class _Compiling(threading.local):
    """The blobs of the shader that this thread compiles. Dawn's own shaders have none."""

    blobs: dict[bytes, bytes] | None = None


class ShaderCache:
    """Answers Dawn's blob cache. One file has all the blobs of a shader, so Dawn never waits for a disk.

    `identity` only spreads devices over files: Dawn's keys have all that a blob depends on.
    """

    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._compiling = _Compiling()
        self.descriptor = dawn_h.CacheDescriptor(
            h.Chain(type=dawn_h.STYPE_CACHE),
            load=dawn_h.LoadCallbackInfo(callback=dawn_h.LoadCallback(self._load)),
            store=dawn_h.StoreCallbackInfo(callback=dawn_h.StoreCallback(self._store)),
        )

    @contextlib.contextmanager
    def serving(self, shader: Shader) -> Iterator[None]:
        """This thread compiles `shader` meanwhile."""
        if (folder := cache_dir()) is None:
            yield
            return
        name = hashlib.sha256(f"{self._identity} {shader.source}".encode()).hexdigest()
        path = folder / "shaders" / name
        known = _read(path)
        blobs = dict(known)
        self._compiling.blobs = blobs
        try:
            yield
        finally:
            self._compiling.blobs = None
        if blobs.keys() != known.keys():
            _write(path, blobs)

    def _load(self, key_size: int, key: int, size: int, value: int | None, *userdata: object) -> int:
        """Dawn asks for the size, and then for the content."""
        if not self._compiling.blobs:
            return 0
        blob = self._compiling.blobs.get(_digest(key, key_size), b"")
        if value and size == len(blob):
            ctypes.memmove(value, blob, size)
        return len(blob)

    def _store(self, key_size: int, key: int, size: int, value: int, *userdata: object) -> None:
        if self._compiling.blobs is not None:
            self._compiling.blobs[_digest(key, key_size)] = ctypes.string_at(value, size)


def _digest(address: int, size: int) -> bytes:
    return hashlib.sha256(ctypes.string_at(address, size)).digest()


def _read(path: Path) -> dict[bytes, bytes]:
    blobs = {}
    try:
        # The checksum of zlib catches damage.
        content = zlib.decompress(load(path))
        end = 0
        while end < len(content):
            digest, size = _HEADER.unpack_from(content, end)
            end += _HEADER.size + size
            blobs[digest] = content[end - size : end]
    except (OSError, zlib.error, struct.error):
        return {}
    return blobs


def _write(path: Path, blobs: dict[bytes, bytes]) -> None:
    content = b"".join(_HEADER.pack(digest, len(blob)) + blob for digest, blob in blobs.items())
    with contextlib.suppress(OSError):
        save(path, zlib.compress(content, 1))
