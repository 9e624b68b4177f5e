"""The one way to change a `TensorGraph`: build it again from the leaves up, with a rule."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TypeAlias

from etwgpu.ir import shapes
from etwgpu.ir.tensor import Tensor
from etwgpu.ir.tensor_graph import TensorGraph

# Gives a tensor with the same shape, dtype and elements, or None to leave it. What a rule makes is
# rewritten too, so it must not match again for ever.
Rule: TypeAlias = Callable[[Tensor], Tensor | None]


def rewrite(
    graph: TensorGraph,
    rule: Rule | None = None,
    *,
    replaced: Mapping[Tensor, Tensor] | None = None,
    share: bool = True,
) -> TensorGraph:
    """`graph` with `rule` tried on each tensor, once its operands have been rewritten.

    A pass that must see a tensor's readers decides beforehand, and gives its choices as `replaced`.
    With `share`, tensors that are made in the same way from the same operands become one.
    """
    rewriter = _Rewriter(graph.origins, rule, replaced or {}, share)
    # Equal tensors need nothing of the sizes that lowering has not required already.
    with shapes.requirements():
        new = {root: rewriter.final(root) for root in graph.roots}
    return replace(
        graph,
        outputs=[new[x] if isinstance(x, Tensor) else x for x in graph.outputs],
        updates={state: tuple(new[x] for x in values) for state, values in graph.updates.items()},
        items={name: new[x] for name, x in graph.items.items()},
        origins=rewriter.origins,
    )


class _Rewriter:
    def __init__(
        self, origins: Mapping[Tensor, int], rule: Rule | None, replaced: Mapping[Tensor, Tensor], share: bool
    ) -> None:
        self.origins = dict(origins)
        self._rule = rule
        self._share = share
        self._done: dict[Tensor, Tensor] = {}
        # Tensors that wait for the result of another.
        self._successors = dict(replaced)
        self._shared: dict[Hashable, Tensor] = {}

    def final(self, root: Tensor) -> Tensor:
        # A model is deeper than Python's stack.
        stack = [root]
        while stack:
            tensor = stack[-1]
            successor = self._successors.get(tensor)
            needed = tensor.operands if successor is None else (successor,)
            if tensor in self._done:
                stack.pop()
            elif waiting := [other for other in needed if other not in self._done]:
                for other in waiting:
                    self._inherit(tensor, other)
                stack += reversed(waiting)
            elif successor is not None:
                self._done[tensor] = self._done[successor]
            else:
                self._visit(tensor)
        return self._done[root]

    def _visit(self, tensor: Tensor) -> None:
        new = tensor.with_operands(self._done.__getitem__)
        if self._share and (recipe := new.recipe()) is not None:
            new = self._shared.setdefault(recipe, new)
        if new is tensor and self._rule is not None and (better := self._rule(tensor)) is not None:
            new = better
        if new is tensor:
            self._done[tensor] = tensor
        else:
            self._successors[tensor] = new

    def _inherit(self, old: Tensor, new: Tensor) -> None:
        if old in self.origins:
            self.origins.setdefault(new, self.origins[old])
