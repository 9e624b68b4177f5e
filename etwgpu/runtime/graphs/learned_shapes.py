"""Runs a graph of which only upper bounds are known, as in stock files.

Such a file does not say which dimensions vary, or which are equal. So the calls tell: a size becomes
a symbol once it has had two values, and sizes that have always been equal share one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from etwgpu.errors import InputError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.graph import Graph, TensorType
from etwgpu.runtime.graphs.runner import GraphRunner, Outputs

# How many graphs are kept where an op needs fixed sizes, or a float that changes.
MAX_VARIANTS = 16
_INT32_MAX = 2**31 - 1
Observer = Callable[[GraphRunner, list[Any]], None]


class ShapeLearningRunner:
    """`current` is the executable of the last call."""

    def __init__(self, graph: Graph, make: Callable[[Graph], GraphRunner]) -> None:
        self.graph, self._make = graph, make
        self.variants: dict[tuple[Any, ...], GraphRunner] = {}
        self._bounds: list[Any] = [
            n for i in graph.inputs for n in (i.type.shape if isinstance(i.type, TensorType) else [None])
        ]
        self._seen: list[list[Any]] = []
        self._pattern: list[Any] = []
        self._fixed = False
        self.current: GraphRunner | None = None

    def run(
        self, inputs: Sequence[Any], outputs: Outputs, on_device: bool, observer: Observer | None
    ) -> list[Any]:
        sizes = [n for value in inputs for n in getattr(value, "shape", [value])]
        if len(sizes) != len(self._bounds):
            raise InputError("A tensor inside the model has the wrong number of dimensions.")
        while True:
            pattern = sizes if self._fixed else self._generalize(sizes)
            self.current = self._variant(pattern)
            # Other numbers than integers are part of the graph.
            given = [0 if isinstance(value, bool | float | None) else value for value in inputs]
            try:
                if observer:
                    self.current.prepare(outputs)
                    observer(self.current, given)
                return self.current.run(given, outputs, on_device)
            except Unsupported as error:
                self.variants.popitem()[1].close()
                if pattern != sizes:
                    self._fixed = True
                elif any(bound not in (None, size) for bound, size in zip(self._bounds, sizes)):
                    raise InputError(f"The sizes of these inputs do not fit the model: {error}") from error
                else:
                    raise

    def prepare(self) -> None:
        """Plans for the bounds."""
        self.current = self._variant(self._bounds)
        self.current.prepare()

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
        least, most, first = min(column), max(column), columns.index(column)
        if least == most:
            return least
        bound = self._bounds[first]
        lo = -sym.INT64_MAX if least < 0 else 0 if bound is None else min(least, 1)
        hi = next(limit for limit in (bound or _INT32_MAX, _INT32_MAX, sym.INT64_MAX, most) if most <= limit)
        return sym.symbol(f"s{first}", lo, hi, column[-1])

    def _variant(self, pattern: list[Any]) -> GraphRunner:
        key = tuple((size, type(size), repr(size)) for size in pattern)
        executable = self.variants.pop(key, None) or self._make(self._specialize(pattern))
        self.variants[key] = executable
        if len(self.variants) > MAX_VARIANTS:
            self.variants.pop(next(iter(self.variants))).close()
        return executable

    def _specialize(self, pattern: list[Any]) -> Graph:
        sizes, inputs, numbers = iter(pattern), [], {}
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
            return numbers.get(getattr(value, "id", None), value)  # type: ignore[arg-type]

        nodes = [
            replace(node, args=filled(node.args), kwargs={k: filled(v) for k, v in node.kwargs.items()})
            for node in (self.graph.nodes if numbers else ())
        ]
        return replace(
            self.graph, inputs=inputs, nodes=nodes or self.graph.nodes, outputs=filled(self.graph.outputs)
        )
