"""The kernel of Scatter: a thread for each value. Where values may meet, they combine atomically."""

from collections.abc import Sequence

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Scatter
from etwgpu.ir.promotion import I64, U32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import LIGHT, Kernel
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import variable
from etwgpu.shaders.wgsl.storage import Storage

THREADS = 64


def scatter_kernels(root: Scatter, job: Job) -> list[Kernel]:
    is_narrow = root.op == "set" and root.dtype.itemsize < 4
    in_fours = root.offsets.rank > 0 and sym.divides(4, root.offsets.shape[-1]) and sym.divides(4, root.numel)
    lanes = 4 if is_narrow and in_fours else 1
    count = root.offsets.numel // lanes
    module = Module(job.target, THREADS, sym.ceil_div(count, THREADS))
    code = Code(module)
    item = code.define("item", count, f"group * {THREADS} + thread")
    code.line(f"if (item >= {module.size(count)}) {{ return; }}")
    if lanes == 1:
        _scatter_one(code, root, job, item)
    else:
        _set_four(code, root, job, item)
    return [job.kernel(module, code.text(), f"scatter {root.op}", family=LIGHT)]


def _set_four(code: Code, root: Scatter, job: Job, item: Size) -> None:
    """Narrow values that fill whole words need no atomics. Only the data says whether they do."""
    indices = [shapes.unflatten(item * 4 + n, root.offsets.shape) for n in range(4)]
    first, *others = code.values([job.read(root.offsets, index) for index in indices])
    tests = [f"{first} >= 0", f"{first} < {code.index(root.numel)}", f"({first} & 3) == 0"]
    tests += [f"{other} == {first} + {n}" for n, other in enumerate(others, 1)]
    with code.block(f"if ({' && '.join(tests)})"):
        quad = code.define("quad", root.numel // 4, f"{first} >> 2u")
        places = [shapes.unflatten(quad * 4 + n, root.shape) for n in range(4)]
        values = [job.read(root.values, index) for index in indices]
        code.store({job.storage(root): list(zip(places, values))})
        code.line("return;")
    with code.loop("lane", "0", "4"):
        _scatter_one(code, root, job, item * 4 + code.loop_index("lane", 4))


def _scatter_one(code: Code, root: Scatter, job: Job, item: Size) -> None:
    index = shapes.unflatten(item, root.offsets.shape)
    flat = code.define("place", root.numel, code.values([job.read(root.offsets, index)])[0])
    with code.block(f"if (place >= 0 && place < {code.index(root.numel)})"):
        _apply(code, root, job.storage(root), flat, job.read(root.values, index))


def _apply(code: Code, root: Scatter, place: Storage, flat: Size, value: Expr) -> None:
    code.values([value])
    if root.op == "set":
        code.store({place: [(shapes.unflatten(flat, root.shape), value)]})
    elif root.dtype is I64:
        low = value.to(U32)
        before = _combine(code, place, flat * 2, "add", low)
        _combine(code, place, flat * 2 + 1, "add", (value >> 32).to(U32) + (before + low < low))
    else:
        _combine(code, place, flat, root.op, value)


def store_results(code: Code, job: Job, lanes: Sequence[tuple[Index, dict[Tensor, Expr]]]) -> None:
    """The epilogue of a kernel whose members may be Scatters that set."""
    scatters = [x for x in job.stored if isinstance(x, Scatter)]
    writes = [
        (x, job.read(x.offsets, at), value) for x in scatters for at, value in job.elements(x.values, lanes)
    ]
    code.values([part for _, *parts in writes for part in parts])
    code.store(job.results(lanes, [x for x in job.stored if x not in scatters]))
    for x, offset, value in writes:
        name = code.value(offset)
        with code.block(f"if ({name} >= 0 && {name} < {code.index(x.numel)})"):
            code.store(
                {job.storage(x): [(shapes.unflatten(code.define("place", x.numel, name), x.shape), value)]}
            )


def _combine(code: Code, place: Storage, word: Size, op: str, value: Expr) -> Expr:
    """Applies `op` with `value` to one word, again if another thread came between. Gives its old value."""
    module = code.module
    module.exact_indices[word] = None
    at = code.index(word)
    before = next(module.names)
    code.values([value])
    code.line(f"var {before}: u32;")
    with code.block("loop"):
        code.line(f"{before} = {module.accessor(place, 'load')}({at});")
        (new,) = code.values([expr.apply(op, variable(before, U32).bitcast(value.dtype), value).bitcast(U32)])
        code.line(f"if ({module.accessor(place, 'swap')}({at}, {before}, {new})) {{ break; }}")
    return variable(before, U32)
