"""The result of each of the planner's passes, as text."""

from collections.abc import Iterable, Iterator

from etwgpu.ir.printing import Printer
from etwgpu.ir.tensor import Map, Tensor
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.planner.fusion import Fusion
from etwgpu.planner.generate import Schedule
from etwgpu.planner.in_place import Placement
from etwgpu.planner.pipeline import Result
from etwgpu.planner.storage import Storages


class Explainer:
    """A `watch` for `plan`. A tensor has one name throughout `texts`."""

    def __init__(self) -> None:
        # By the name of the pass.
        self.texts: dict[str, str] = {}
        self._printer = Printer()
        self._graph = ""
        self._tensors: list[Tensor] = []

    def __call__(self, name: str, result: Result) -> None:
        if isinstance(result, TensorGraph):
            text = self._printer.graph(result)
            self.texts[name] = "no change" if text == self._graph else text
            self._graph = text
            self._tensors = result.tensors()
        else:
            self.texts[name] = "\n".join(self._lines(result)) or "no change"

    def _lines(self, result: Placement | set[Tensor] | Fusion | Storages | Schedule) -> Iterator[str]:
        if isinstance(result, Placement):
            yield from self._writes(result)
        elif isinstance(result, set):
            maps = [x for x in self._tensors if x in result and isinstance(x, Map)]
            yield f"stored Maps: {self._names(maps)}"
        elif isinstance(result, Fusion):
            for group in result.groups:
                epilogue = [x for x in group.stored if x not in group.roots]
                yield self._names(group.roots) + (f", then {self._names(epilogue)}" if epilogue else "")
        elif isinstance(result, Storages):
            for x, place in result.of.items():
                kind = result.fixed[place].kind if place in result.fixed else "temporary"
                yield f"{self._names([x])}: {kind}, {place.dtype}, dimension order {list(place.order)}"
        else:
            steps = [("call", kernel) for stage in result.stages for kernel in stage.kernels]
            for when, kernel in [*(("load", kernel) for kernel in result.setup), *steps]:
                roots = (root for group in result.groups[kernel] for root in group.roots)
                yield f"at {when}: {kernel.label} for {self._names(roots)}, {kernel.groups} workgroups"

    def _writes(self, placement: Placement) -> Iterator[str]:
        known = set(self._tensors)
        writes = placement.flow.writes
        self._tensors = placement.flow.tensors
        yield from (self._printer.tensor(x) for x in self._tensors if x not in known)
        for new, old in writes.overwrites.items():
            after = f", after {self._names(writes.after[new])}" if new in writes.after else ""
            yield f"{self._names([new])} overwrites {self._names([old])}{after}"

    def _names(self, tensors: Iterable[Tensor]) -> str:
        return " ".join(map(self._printer.name, tensors))
