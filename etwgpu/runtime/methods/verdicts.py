"""What the registry of ops says about a file. The answers are kept, to spare a later load its import."""

import contextlib
import hashlib
import json
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from etwgpu import cache
from etwgpu.ir.graph import Node
from etwgpu.runtime import plan_cache
from etwgpu.serialization.deferred import BlobNodes

# Of all files together. The oldest go first.
MAX_ANSWERS = 4096


class Verdicts:
    """An answer is the reason why the GPU cannot run something, or None if it can."""

    def __init__(self) -> None:
        folder = cache.cache_dir()
        self._path = folder and folder / "verdicts" / plan_cache.source_digest()
        self._kept: dict[str, str | None] = {}
        self._asked: dict[str, str | None] = {}
        if self._path:
            with contextlib.suppress(OSError, zlib.error, ValueError, TypeError):
                self._kept = dict(json.loads(zlib.decompress(cache.load(self._path))))

    def accepts_blob(self, digest: str) -> bool:
        """Whether a blob of this digest is known to be sound, and to have a lowering for each op."""
        return digest in self._kept

    def unknown_ops(self, nodes: Sequence[Node]) -> set[str]:
        key = nodes.digest if isinstance(nodes, BlobNodes) else _key(sorted({node.op for node in nodes}))
        if key in self._kept:
            return set()
        from etwgpu import ops

        used = {node.op for node in nodes}
        unknown = used - ops.names()
        if not unknown and used.isdisjoint(ops.CUSTOM):
            self._asked[key] = None
        return unknown

    def refusal(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        key = _key((op, args, kwargs))
        if key not in self._asked:
            # Once the registry is there, it may have gained lowerings from outside the package.
            if key in self._kept and "etwgpu.ops" not in sys.modules:
                return self._kept[key]
            from etwgpu import ops

            if op in ops.CUSTOM:
                return ops.refusal(op, args, kwargs)
            self._asked[key] = ops.refusal(op, args, kwargs)
        return self._asked[key]

    def save(self) -> None:
        answers = self._kept | self._asked
        if self._path and answers != self._kept:
            newest = list(answers.items())[-max(MAX_ANSWERS, len(self._asked)) :]
            with contextlib.suppress(OSError):
                cache.save(self._path, zlib.compress(json.dumps(newest).encode(), 1))


def _key(question: object) -> str:
    return hashlib.sha256(repr(question).encode()).hexdigest()[:32]
