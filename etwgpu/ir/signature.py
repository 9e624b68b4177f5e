"""How a method is called, and what it returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etwgpu.ir.graph import Argument, TensorType


@dataclass(frozen=True)
class Tree:
    """The nesting of arguments or results: a leaf, tuple, list, dict, namedtuple or record.

    The last three have a key for each child. A record is any other class, such as a dataclass, and its
    `name` is like "module:Class".
    """

    kind: str = "leaf"
    children: tuple["Tree", ...] = ()
    keys: tuple[Any, ...] = ()
    name: str = ""

    def parts(self, prefix: str = "") -> Iterator[tuple[str, "Tree"]]:
        """Every tree below this one, with its name."""
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield f"{prefix}{key}", child
            yield from child.parts(f"{prefix}{key}.")

    def paths(self) -> list[str]:
        """The name of each leaf, like `cache.0.key`."""
        return [name for name, part in [("", self), *self.parts()] if part.kind == "leaf"]


@dataclass(frozen=True)
class Parameter:
    """One flattened argument: a tensor, a dynamic integer (a `Sym`), or the value that export fixed."""

    name: str
    type: "TensorType | Argument"


@dataclass(frozen=True)
class Omission:
    """A node that the partitioner left out. `blocked` means that the user asked for that."""

    op: str
    reason: str
    module: str = ""
    source: str = ""
    blocked: bool = False


@dataclass(frozen=True)
class Signature:
    """`arguments` is a dict by parameter name, of which the first `positional` may come by position.

    `outer` has an entry for each weight or buffer that stays outside the delegates, in the order of
    the .pte's values: the name of a buffer, or nothing for a weight. `first_values` has, for each of
    those that the method writes to, its position and the key of its first value (nothing for zeros).
    """

    arguments: Tree
    positional: int
    inputs: tuple[Parameter, ...]
    results: Tree
    outer: tuple[str, ...] = ()
    omissions: tuple[Omission, ...] = ()
    first_values: tuple[tuple[int, str], ...] = ()
