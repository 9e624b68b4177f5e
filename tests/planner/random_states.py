"""Random methods that share states, and write to them as export records it: through copies of views."""

from dataclasses import replace

import torch

from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Ref, StateSpec, TensorType
from tests.planner.random_graphs import EXACT_STEPS, RUNS, Builder, Rejected, Value, dtype_of


class StatefulModel:
    """`call` runs a method in eager, on `states`. `reader` is a graph that returns the states."""

    def __init__(self, random):
        generator = torch.Generator().manual_seed(random.getrandbits(32))
        shape = random.choices([1, 2, 3, 4, 6, 8], k=random.randint(1, 3))
        self.states = []
        for _ in range(random.randint(1, 3)):
            shape = random.choice([shape, shape, random.sample(shape, len(shape)), [*shape, 2]])
            dtype = random.choice([torch.float32] * 5 + [torch.int64, torch.int8, torch.float16])
            self.states.append(torch.randint(-4, 5, shape, generator=generator).to(dtype))
        self.data = {f"state{n}": memoryview(x.numpy().tobytes()) for n, x in enumerate(self.states)}
        self.methods = [Method(random, self.states) for _ in range(random.randint(1, 3))]
        for method in self.methods:
            self.data |= method.data
        specs = [replace(spec, update=None) for spec in self.methods[0].graph.states]
        self.reader = Graph(states=specs, outputs=[Ref(spec.id) for spec in specs])

    def call(self, method, inputs):
        """The results; or None, with the states left alone, if the numbers grow too fine to be exact."""
        graph = method.graph
        values = {spec.id: x for spec, x in zip([*graph.inputs, *graph.states], [*inputs, *self.states])}
        values |= method.constants

        def resolve(arg):
            if isinstance(arg, list | tuple):
                return [resolve(entry) for entry in arg]
            if isinstance(arg, DType):
                return getattr(torch, arg.name)
            return values[arg.id] if isinstance(arg, Ref) else arg

        for node in graph.nodes:
            _, name, overload = node.op.split(".")
            function = getattr(getattr(torch.ops.aten, name), overload)
            result = function(*resolve(node.args), **{key: resolve(arg) for key, arg in node.kwargs.items()})
            values[node.results[0]] = result
            if isinstance(result, torch.Tensor):
                wide = result.double()
                if not ((wide.abs() < 500) & (wide * 16 % 1 == 0)).all():
                    return None
        self.states = [resolve(spec.update or Ref(spec.id)) for spec in graph.states]
        return resolve(graph.outputs)


class Method(Builder):
    def __init__(self, random, states):
        super().__init__(random)
        self.constants = {}
        # The positions of the inputs that index a state.
        self.indices = []
        self._checks = []
        self.current = [self._state(f"state{n}", initial) for n, initial in enumerate(states)]
        self.tensors += self.current
        self.grow([*EXACT_STEPS, *[change_state] * 14, *[read_state] * 5], random.randint(2, 10))
        self.graph.states = [
            replace(spec, update=new.ref) for spec, new in zip(self.graph.states, self.current)
        ]
        # A bad index must be found even if the write that it was made for was dropped.
        for index, size in self._checks:
            zeros = self.constant(torch.zeros(size))
            self.graph.outputs.append(self.call("index_select", zeros, 0, index).ref)

    def constant(self, tensor):
        value = super().constant(tensor)
        self.constants[value.ref.id] = tensor
        return value

    def index(self, size):
        """An input of positions below `size`. Its length may be dynamic."""
        length = self.random.choice([1, 2, 3, *self.symbols])
        lengths = self.symbols.get(length, [length] * RUNS)
        value = Value(
            Ref(next(self.ids)), [torch.randint(size, [n], generator=self.generator) for n in lengths]
        )
        self.indices.append(len(self.inputs))
        self.inputs.append(value)
        self.graph.inputs.append(InputSpec(value.ref.id, "index", TensorType(DType.int64, (length,))))
        self._checks.append((value, size))
        return value

    def like(self, x, shape=None):
        """Small whole numbers from some earlier tensor, with the dtype of `x` and by default its shape."""
        shape = list(x.runs[0].shape) if shape is None else shape
        source, count = self.pick(), torch.Size(shape).numel()
        if any(list(run.shape) != shape for run in source.runs):
            flat = self.call("constant_pad_nd", self.call("view_copy", source, [-1]), [0, count], 1)
            source = self.call("view_copy", self.call("slice_copy.Tensor", flat, 0, 0, count), shape)
        if source not in self.current:
            source = self.call("clamp", self.call("floor", self.floats(source)), -3, 3)
        return self.call("_to_copy", source, dtype=x.runs[0].dtype)

    def _state(self, name, initial):
        kind = TensorType(dtype_of(initial.dtype), tuple(initial.shape))
        self.graph.states.append(StateSpec(number := next(self.ids), name, name, kind))
        return Value(Ref(number), [initial] * RUNS)


def read_state(b, _):
    return b.random.choice(b.current)


def change_state(b, _):
    chosen = b.random.randrange(len(b.current))
    b.current[chosen] = change(b, b.current[chosen])
    return b.current[chosen]


def change(b, x):
    """A new value for `x`, which has a fixed shape. Its old and its new value may both be read later."""
    b.tensors.append(x)
    for _ in range(b.random.choice([1, 1, 2])):
        x = b.random.choice(CHANGES if x.rank else [overwrite, accumulate])(b, x)
    b.tensors.append(x)
    return x


def overwrite(b, x):
    return b.like(x)


def accumulate(b, x):
    other = b.random.choice([b.like(x), b.call("amax", x, [], True), b.call("flip", x, list(range(x.rank)))])
    return b.call("clamp", b.call("sub.Tensor", other, x), -9, 9)


def by_index(b, x):
    dim = b.dim(x)
    index, shape = b.index(x.size(dim)), list(x.runs[0].shape)
    along = b.call("view_copy", index, [-1 if d == dim else 1 for d in range(x.rank)])
    steps = b.call("_to_copy", b.call("cumsum", b.call("clamp", along, 0, 1), dim), dtype=x.runs[0].dtype)
    values = b.call(
        "add.Tensor", b.like(x, [*shape[:dim], 1, *shape[dim + 1 :]]), b.call("clamp", steps, 0, 3)
    )
    if b.random.random() < 0.3:
        return b.call("index_add", x, dim, index, values)
    return b.call("index_put", x, [*[None] * dim, index], values)


def through_select(b, x):
    dim = b.dim(x)
    at = b.random.randrange(x.size(dim))
    new = change(b, b.call("select_copy.int", x, dim, at))
    if b.random.random() < 0.6:
        return b.call("select_scatter", x, new, dim, at)
    # As export decomposes it.
    mask = b.call("eq.Scalar", b.call("arange", x.size(dim)), at)
    mask = b.call("view_copy", mask, [-1 if d == dim else 1 for d in range(x.rank)])
    spread = b.call("expand_copy", b.call("unsqueeze_copy", new, dim), list(x.runs[0].shape))
    return b.call("where.self", mask, spread, x)


def through_slice(b, x):
    dim = b.dim(x)
    cut = (dim, b.random.choice([0, 1, -2]), b.random.choice([None, -1, 3]), b.random.choice([1, 1, 2]))
    part = b.call("slice_copy.Tensor", x, *cut)
    if not part.runs[0].numel():
        raise Rejected
    return b.call("slice_scatter", x, change(b, part), *cut)


def through_permute(b, x):
    order = b.random.sample(range(x.rank), x.rank)
    new = change(b, b.call("permute_copy", x, order))
    return b.call("permute_copy", new, [order.index(dim) for dim in range(x.rank)])


def through_reshape(b, x):
    new = change(b, b.call("view_copy", x, b.random.choice([[-1], [2, -1], [-1, x.size(-1)]])))
    return b.call("view_copy", new, list(x.runs[0].shape))


CHANGES = [
    overwrite,
    accumulate,
    *[by_index] * 5,
    through_select,
    through_slice,
    through_permute,
    through_reshape,
]
