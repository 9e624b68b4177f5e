"""Random graphs of ATen ops, each run in eager at several values of its dynamic sizes as it grows."""

import hashlib
import itertools
from dataclasses import dataclass

import torch

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType, WeightSpec

RUNS = 3
LARGEST, MOST_ELEMENTS = 500, 20_000


@dataclass(eq=False)
class Value:
    ref: Ref
    # One tensor or integer for each run.
    runs: list
    # Exact values are small multiples of a power of two, so comparing or truncating them is safe.
    exact: bool = True

    @property
    def rank(self):
        return self.runs[0].dim()

    def size(self, dim):
        """The size, if it is the same in every run."""
        sizes = {x.shape[dim] for x in self.runs}
        return sizes.pop() if len(sizes) == 1 else None


class Rejected(Exception):
    """Eager refuses the op, or its result is too large to compare well."""


def dtype_of(dtype):
    return DType[str(dtype).removeprefix("torch.")]


class Builder:
    def __init__(self, random):
        self.random = random
        self.graph = Graph()
        self.data = {}
        self.ids = itertools.count()
        self.generator = torch.Generator().manual_seed(random.getrandbits(32))
        sizes = [1, 2, 3, 4, 5, 7, 8, 12, 17, 33]
        self.symbols = {
            sym.symbol(name, 1, random.choice([40, None]), random.choice(sizes)): random.sample(sizes, RUNS)
            for name in "st"
        }
        self.inputs = []
        dims = [*self.symbols, *self.symbols, 1, 2, 3, 4, 4, 6, 8, 16]
        shape = random.sample(dims, random.randint(1, 4))
        self.tensors = [self.input(shape), self.input([random.choice([n, n, 1]) for n in shape])]
        if random.random() < 0.5:
            self.tensors.append(self.input(random.sample(dims, 2)))

    def grow(self, steps, count):
        for _ in range(count):
            x = self.pick()
            nodes, tensors = len(self.graph.nodes), len(self.tensors)
            try:
                self.tensors.append(self.random.choice(steps)(self, x))
            except Rejected:
                del self.graph.nodes[nodes:], self.tensors[tensors:]
        self.outputs = [self.tensors[-1], *self.random.sample(self.tensors, self.random.randint(0, 2))]
        self.graph.outputs = [value.ref for value in self.outputs]
        return self

    def values(self, shape, dtype=torch.float32):
        whole = torch.randint(-4, 5, shape, generator=self.generator)
        return (
            whole > 0 if dtype is torch.bool else (whole / 2 if dtype.is_floating_point else whole).to(dtype)
        )

    def input(self, shape):
        dtype = self.random.choice([torch.float32] * 6 + [torch.int64, torch.int8, torch.bool])
        runs = [
            self.values([self.symbols.get(n, [n] * RUNS)[run] for n in shape], dtype) for run in range(RUNS)
        ]
        self.inputs.append(Value(Ref(number := next(self.ids)), runs))
        self.graph.inputs.append(InputSpec(number, f"x{number}", TensorType(dtype_of(dtype), tuple(shape))))
        return self.inputs[-1]

    def constant(self, tensor):
        number = next(self.ids)
        key = hashlib.sha256(data := tensor.numpy().tobytes()).hexdigest()
        self.data[key] = memoryview(data)
        kind = TensorType(dtype_of(tensor.dtype), tuple(tensor.shape))
        self.graph.constants.append(WeightSpec(number, key, kind))
        return Value(Ref(number), [tensor] * RUNS)

    def pick(self):
        return self.random.choice(self.tensors[-2:] * 3 + self.tensors)

    def dim(self, x, least=1):
        if x.rank < least:
            raise Rejected
        return self.random.randrange(x.rank)

    def call(self, op, *args, exact=True, needs_exact=False, **kwargs):
        operands = [
            v for arg in args for v in (arg if isinstance(arg, list) else [arg]) if isinstance(v, Value)
        ]
        if needs_exact and not all(value.exact for value in operands):
            raise Rejected

        def given(arg, pick):
            if isinstance(arg, list):
                return [given(entry, pick) for entry in arg]
            return pick(arg) if isinstance(arg, Value) else arg

        name, overload = op.split(".") if "." in op else (op, "default")
        function = getattr(getattr(torch.ops.aten, name), overload)
        try:
            runs = [function(*given(list(args), lambda v, n=n: v.runs[n]), **kwargs) for n in range(RUNS)]
        except (RuntimeError, IndexError):
            raise Rejected from None
        runs = [x[0] if isinstance(x, tuple) else x for x in runs]
        for x in runs:
            if isinstance(x, torch.Tensor):
                if x.numel() > MOST_ELEMENTS or x.dim() > 6 or not (x.float().abs() < LARGEST).all():
                    raise Rejected
                exact &= bool((x.float() * 16 % 1 == 0).all())
        number = next(self.ids)
        stored = {key: dtype_of(value) if key == "dtype" else value for key, value in kwargs.items()}
        self.graph.nodes.append(
            Node(f"aten.{name}.{overload}", tuple(given(list(args), lambda v: v.ref)), stored, (number,))
        )
        return Value(Ref(number), runs, exact and all(value.exact for value in operands))

    def shape(self, x):
        return [self.call("sym_size.int", x, dim) for dim in range(x.rank)]

    def floats(self, x):
        return self.call("_to_copy", x, dtype=torch.float32)


def unary(b, x):
    op = b.random.choice(["relu", "neg", "abs", "tanh", "sigmoid", "sin"])
    return b.call(op, x, exact=op in ("relu", "neg", "abs"))


def binary(b, x):
    op = b.random.choice(["add.Tensor", "add.Tensor", "sub.Tensor", "mul.Tensor", "maximum", "lt.Tensor"])
    weight = x.rank and x.size(-1) and b.random.random() < 0.25
    other = b.constant(b.values([x.size(-1)])) if weight else b.pick()
    return b.call(op, x, other, needs_exact=op.startswith("lt"))


def where(b, x):
    return b.call("where.self", b.call("gt.Scalar", b.pick(), 0, needs_exact=True), x, b.pick())


def cast(b, x):
    dtype = b.random.choice([torch.float32, torch.int64, torch.int32, torch.int16, torch.bool])
    return b.call("_to_copy", x, dtype=dtype, needs_exact=True)


def permute(b, x):
    return b.call("permute_copy", x, b.random.sample(range(x.rank), x.rank))


def reshape(b, x):
    shape, dim = b.shape(x), b.dim(x)
    parts = b.random.choice([[-1], [-1], [2, -1], [-1, 4], [1, -1], [-1, shape[dim]]])
    return b.call("view_copy", x, shape[:dim] + parts + shape[dim + b.random.randint(1, 3) :])


def cut(b, x):
    start, end = (b.random.choice([None, None, 0, 1, 2, 4, -1, -3]) for _ in range(2))
    return b.call("slice_copy.Tensor", x, b.dim(x), start, end, b.random.choice([1, 1, 2, 3]))


def select(b, x):
    return b.call("select_copy.int", x, b.dim(x), b.random.choice([0, 1, -1]))


def expand(b, x):
    dim = b.random.randint(0, x.rank)
    size = b.random.choice([2, 4, *b.shape(b.pick())])
    return b.call(
        "expand_copy", b.call("unsqueeze_copy", x, dim), [-1] * dim + [size] + [-1] * (x.rank - dim)
    )


def cat(b, x):
    return b.call(
        "cat", [x, *(b.random.choice([x, b.pick()]) for _ in range(b.random.randint(1, 3)))], b.dim(x)
    )


def pad(b, x):
    return b.call("constant_pad_nd", x, [b.random.randint(0, 3) for _ in range(2 * (b.dim(x) + 1))], 1)


def flip(b, x):
    return b.call("flip", x, [b.dim(x)])


def gather(b, x):
    index = torch.randint(2, [b.random.choice([1, 4, 5])], generator=b.generator)
    return b.call("index_select", x, b.dim(x), b.constant(index))


def reduction(b, x):
    op = b.random.choice(["sum.dim_IntList", "amax", "amin", "mean.dim"])
    dims = sorted({b.dim(x), b.dim(x)})[: b.random.randint(1, 2)]
    return b.call(op, x, dims, b.random.random() < 0.6, exact=op != "mean.dim")


def positions(b, x):
    return b.call(b.random.choice(["argmax", "cumsum"]), x, b.dim(x), needs_exact=True)


def softmax(b, x):
    return b.call("_softmax", b.call("tanh", x, exact=False), b.dim(x), False)


def layer_norm(b, x):
    shape = b.shape(x)[b.dim(x) :]
    return b.call("native_layer_norm", b.floats(x), shape, None, None, 0.5, exact=False)


def linear(b, x):
    b.dim(x)
    width = b.random.choice([1, 3, 4, 8, 36])
    return b.call(
        "linear", b.floats(x), *(b.constant(b.values(s)) for s in ([width, x.size(-1) or 1], [width]))
    )


def square(b, x):
    b.dim(x, 2)
    rows = b.call("view_copy", b.floats(x), [-1, *b.shape(x)[-2:]])
    pair = [rows, b.call("permute_copy", rows, [0, 2, 1])]
    return b.call("bmm", *b.random.sample(pair, 2))


def convolution(b, x):
    channels = x.rank in (3, 4) and x.size(1)
    if not channels:
        raise Rejected
    groups, taps, stride, padding = (
        b.random.choice(n) for n in ([1, 1, channels], [1, 2, 3], [1, 2], [0, 1])
    )
    weight = b.values([b.random.choice([1, 4]) * groups, channels // groups, *[taps] * (x.rank - 2)])
    settings = [[n] * (x.rank - 2) for n in (stride, padding, 1, 0)]
    return b.call(
        "convolution", b.floats(x), b.constant(weight), None, *settings[:3], False, settings[3], groups
    )


def attention(b, x):
    b.dim(x, 3)
    x = b.call("tanh", x, exact=False)
    return b.call("scaled_dot_product_attention", x, x, x, None, 0.0, b.random.random() < 0.5)


def written_attention(b, x):
    """Attention as a model writes it, with a mask of its own."""
    b.dim(x, 2)
    rows = b.call("view_copy", b.call("tanh", b.floats(x), exact=False), [-1, *b.shape(x)[-2:]])
    scores = b.call("bmm", b.call("mul.Scalar", rows, 0.5), b.call("permute_copy", rows, [0, 2, 1]))
    if b.random.random() < 0.7:
        square = b.call("full", b.shape(scores)[1:], 1.0)
        hidden = b.call("eq.Scalar", b.call("tril", square, b.random.choice([0, 2])), 0)
        scores = b.call("masked_fill.Scalar", scores, hidden, -400.0)
    return b.call("bmm", b.call("_softmax", scores, -1, False, exact=False), rows)


def scatter_into_constant(b, x):
    dim = b.dim(x)
    shape = b.shape(x)
    index = b.call("remainder.Scalar", b.call("arange", shape[dim]), 3)
    sizes = [x.size(d) for d in range(x.rank)]
    sizes[dim] = shape[dim] = 3
    if None in sizes or b.random.random() < 0.5:
        base = b.call("full", [fixed or size for fixed, size in zip(sizes, shape)], 1.0)
    else:
        base = b.constant(b.values(sizes))
    return b.call("index_add", base, dim, index, b.floats(x))


# These keep exact values exact.
EXACT_STEPS = [binary, permute, reshape, cut] * 2 + [
    *(binary, where, cast, select, expand, cat, pad, flip, gather),
    *(positions, linear, square, convolution, scatter_into_constant),
]
STEPS = [*EXACT_STEPS, unary, unary, reduction, reduction, softmax, layer_norm, attention, written_attention]
