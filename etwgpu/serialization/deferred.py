"""A blob's nodes, which a load whose plan is cached never needs."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from etwgpu.ir.graph import Node
from etwgpu.serialization import blob


class BlobNodes(Sequence[Node]):
    """Stands in for the list of nodes. `digest` is that of the blob's bytes, so it names them."""

    def __init__(self, digest: str, decode: Callable[[], list[Node]]) -> None:
        self.digest = digest
        self._decode = functools.cache(decode)

    def __len__(self) -> int:
        return len(self._decode())

    def __iter__(self) -> Iterator[Node]:
        return iter(self._decode())

    def __getitem__(self, index: Any) -> Any:
        return self._decode()[index]

    def __add__(self, others: Sequence[Node]) -> "BlobNodes":
        return self._between([], list(others))

    def __radd__(self, others: Sequence[Node]) -> "BlobNodes":
        return self._between(list(others), [])

    def _between(self, before: list[Node], after: list[Node]) -> "BlobNodes":
        digest = hashlib.sha256(repr((before, self.digest, after)).encode()).hexdigest()
        return BlobNodes(digest, lambda: [*before, *self, *after])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def read(data: memoryview, is_checked: Callable[[str], bool]) -> blob.Blob:
    """Like `blob.read`. If a blob of this digest has passed the checks before, its nodes wait."""
    # The file may have changed by the time that they are needed.
    content = bytes(data)
    digest = hashlib.sha256(content).hexdigest()
    if is_checked(digest):
        found = blob.read_without_nodes(content)
        nodes = BlobNodes(digest, lambda: blob.read(content).graph.nodes)
    else:
        found = blob.read(content)
        nodes = BlobNodes(digest, found.graph.nodes.copy)
    found.graph.nodes = cast(list[Node], nodes)
    return found
