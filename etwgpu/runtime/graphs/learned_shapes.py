"""Runs a graph of which only upper bounds are known, as in stock files.

Such a file does not say which dimensions vary, or which are equal. So the calls tell: a size becomes
a symbol once it has had two values, and sizes that have always been equal share one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from etwgpu.errors import InputError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.graph import Graph, Ref, TensorType
from etwgpu.runtime.graphs.runner import GraphRunner, Observer, Outputs, Runner
from etwgpu.runtime.player.player import Argument, Pending, UndoLog

# How many graphs are kept where an op needs fixed sizes, or a float that changes.
MAX_VARIANTS = 16
_INT32_MAX = 2**31 - 1


class ShapeLearningRunner(Runner):
    learns_shapes = True

    def __init__(self, graph: Graph, make: Callable[[Graph], GraphRunner]) -> None:
        self.graph = graph
        self._make = make
        # The one of the last call comes last.
        self._variants: dict[tuple[Any, ...], GraphRunner] = {}
        self._bounds: list[Any] = [
            n for i in graph.inputs for n in (i.type.shape if isinstance(i.type, TensorType) else [None])
        ]
        self._seen: list[list[int]] = []
        self._pattern: list[sym.Size] = []
        self._fixed = False

    @property
    def dispatches(self) -> int:
        return self.variants[-1].dispatches if self._variants else 0

    @property
    def variants(self) -> list[GraphRunner]:
        return list(self._variants.values())

    def start(
        self,
        inputs: Sequence[Argument],
        outputs: Outputs = None,
        *,
        keep: bool = False,
        read: bool = True,
        undo_log: UndoLog | None = None,
        observer: Observer | None = None,
    ) -> Pending:
        sizes: list[Any] = [n for value in inputs for n in getattr(value, "shape", [value])]
        if len(sizes) != len(self._bounds):
            raise InputError("A tensor inside the model has the wrong number of dimensions.")
        while True:
            pattern = sizes if self._fixed else self._generalize(sizes)
            runner = self._variant(pattern)
            # Other numbers than integers are part of the graph.
            given = [0 if isinstance(value, bool | float | None) else value for value in inputs]
            try:
                return runner.start(
                    given, outputs, keep=keep, read=read, undo_log=undo_log, observer=observer
                )
            except Unsupported as error:
                self._variants.popitem()[1].close()
                if pattern != sizes:
                    self._fixed = True
                elif any(bound not in (None, size) for bound, size in zip(self._bounds, sizes)):
                    raise InputError(f"The sizes of these inputs do not fit the model: {error}") from error
                else:
                    raise

    def prepare(self) -> None:
        """Plans for the bounds."""
        self._variant(self._bounds).prepare()

    def _generalize(self, sizes: list[Any]) -> list[Any]:
        integers = [size if type(size) is int else 0 for size in sizes]
        if not self._seen:
            self._seen.append(
                [size if bound is None else bound for bound, size in zip(self._bounds, integers)]
            )
        if not self._fits(integers):
            self._seen.append(integers)
            columns = list(zip(*self._seen))
            self._pattern = [self._size(columns, column) for column in columns]
        return [general if type(size) is int else size for general, size in zip(self._pattern, sizes)]

    def _fits(self, sizes: list[int]) -> bool:
        values: dict[Any, int] = {}
        return len(self._pattern) == len(sizes) and all(
            sym.low(general) <= size <= sym.high(general) and values.setdefault(general, size) == size
            for general, size in zip(self._pattern, sizes)
        )

    def _size(self, columns: list[tuple[int, ...]], column: tuple[int, ...]) -> sym.Size:
        least, most = min(column), max(column)
        first = columns.index(column)
        if least == most:
            return least
        bound = self._bounds[first]
        lo = -sym.INT64_MAX if least < 0 else 0 if bound is None else min(least, 1)
        hi = next(limit for limit in (bound or _INT32_MAX, _INT32_MAX, sym.INT64_MAX, most) if most <= limit)
        return sym.symbol(f"s{first}", lo, hi, column[-1])

    def _variant(self, pattern: list[Any]) -> GraphRunner:
        key = tuple((size, type(size), repr(size)) for size in pattern)
        runner = self._variants.pop(key, None) or self._make(self._specialize(pattern))
        self._variants[key] = runner
        if len(self._variants) > MAX_VARIANTS:
            self._variants.pop(next(iter(self._variants))).close()
        return runner

    def _specialize(self, pattern: list[Any]) -> Graph:
        sizes = iter(pattern)
        inputs = []
        numbers = {}
        for spec in self.graph.inputs:
            if isinstance(spec.type, TensorType):
                shape = tuple(next(sizes) for _ in spec.type.shape)
                inputs.append(replace(spec, type=TensorType(spec.type.dtype, shape)))
            elif isinstance(size := next(sizes), bool | float | None):
                inputs.append(replace(spec, type=0))
                numbers[spec.id] = size
            else:
                inputs.append(replace(spec, type=size))

        def filled(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(filled, value))
            return numbers.get(value.id, value) if isinstance(value, Ref) else value

        nodes = [
            replace(node, args=filled(node.args), kwargs={k: filled(v) for k, v in node.kwargs.items()})
            for node in (self.graph.nodes if numbers else ())
        ]
        return replace(
            self.graph, inputs=inputs, nodes=nodes or self.graph.nodes, outputs=filled(self.graph.outputs)
        )
