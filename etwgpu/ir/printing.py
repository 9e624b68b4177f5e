"""A `TensorGraph` as text, a line for each tensor."""

from etwgpu.ir import sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Primitive
from etwgpu.ir.sym import Size, Sym
from etwgpu.ir.tensor import Constant, Map, State, Tensor
from etwgpu.ir.tensor_graph import TensorGraph

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}


class Printer:
    """Names the tensors `t0`, `t1`, ... as it meets them, and keeps the names."""

    def __init__(self) -> None:
        self._names: dict[Tensor, str] = {}

    def name(self, tensor: Tensor) -> str:
        return self._names.setdefault(tensor, f"t{len(self._names)}")

    def graph(self, graph: TensorGraph) -> str:
        lines = [self.tensor(tensor) for tensor in graph.tensors()]
        lines += [f"{name} = {self.name(source)}.item()" for name, source in graph.items.items()]
        lines += [f"{state.name} <- {self._any(values)}" for state, values in graph.updates.items()]
        return "\n".join([*lines, f"return {self._any(tuple(graph.outputs))}"])

    def tensor(self, tensor: Tensor) -> str:
        kind = type(tensor).__name__
        if isinstance(tensor, Map):
            how = self._formula(tensor.body)
            if tensor.order is not None:
                how = f"materialized {how}"
        elif isinstance(tensor, Primitive):
            how = kind + self._any(tensor.arguments())
        elif isinstance(tensor, State):
            how = f"{kind}({tensor.name!r})"
        elif isinstance(tensor, Constant):
            how = f"{kind}({tensor.key[:16]!r})"
        else:
            how = kind
        return f"{self.name(tensor)}: {tensor.dtype}{list(tensor.shape)} = {how}"

    def _any(self, value: object) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(self._any, value))})"
        if isinstance(value, Expr):
            return self._formula(value)
        return self.name(value) if isinstance(value, Tensor) else str(value)

    def _formula(self, root: Expr) -> str:
        """A term that stands in several places is written once, as `(v0 := ...)`."""
        seen: set[Expr] = set()
        repeated: dict[Expr, str | None] = {}
        stack = [root]
        while stack:
            node = stack.pop()
            if node in seen and node.args:
                repeated[node] = None
            elif node not in seen:
                seen.add(node)
                stack += node.args
        count = 0

        def text(node: Expr) -> str:
            nonlocal count
            if name := repeated.get(node):
                return name
            own = self._term(node, [text(arg) for arg in node.args])
            if node not in repeated:
                return own
            repeated[node] = name = f"v{count}"
            count += 1
            return f"({name} := {own})"

        return text(root)

    def _term(self, node: Expr, args: list[str]) -> str:
        sizes = [self._size(size) for size in node.sizes]
        if node.op == "const":
            return str(node.detail)
        if node.op == "parameter":
            return f"${node.detail}"
        if node.op == "read":
            return f"{self.name(node.detail)}[{', '.join(sizes)}]"
        if node.op in _INFIX:
            return f"({args[0]} {_INFIX[node.op]} {args[1]})"
        function = node.dtype.name if node.op in ("cast", "size") else node.op
        return f"{function}({', '.join([*args, *sizes])})"

    def _size(self, size: Size) -> str:
        """With the formula of each gathered index in its place."""

        def named(atom: sym.Atom) -> Size:
            if atom.op == "index" and atom.source is not None:
                return sym.index(self._formula(atom.source), atom.args[0])
            return sym.of(atom)

        gathers = isinstance(size, Sym) and any(atom.source is not None for atom in size.indices)
        return str(sym.substitute(size, named) if gathers else size)
