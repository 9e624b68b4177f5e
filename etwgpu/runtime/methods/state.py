"""What the methods of a program have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from etwgpu.ir.graph import Graph
from etwgpu.runtime.graphs.runner import GraphRunner, Observer
from etwgpu.runtime.player.weights import WeightStore

# See `Options.undo`.
Undo: TypeAlias = Literal["faults", "always", "never"]


@dataclass
class ProgramState:
    """`dispatches` and `cpu_ops` are of the last call, and `version` counts calls and resets."""

    store: WeightStore
    # Gives the function that makes the runner of a graph.
    maker: Callable[[Undo], Callable[[Graph], GraphRunner]]
    lock: RLock = field(default_factory=RLock)
    host_state: dict[str, NDArray[Any]] = field(default_factory=dict)
    version: int = 0
    dispatches: int = 0
    cpu_ops: Sequence[str] = ()
    observer: Observer | None = None
