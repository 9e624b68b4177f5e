"""The kernel around a user's WGSL. It reaches memory only through functions that check their indices."""

from collections.abc import Sequence
from dataclasses import replace

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import UserCode, UserKernel
from etwgpu.ir.promotion import I32, I64, widened
from etwgpu.ir.tensor import Tensor
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.map import each_element
from etwgpu.shaders.wgsl.function import Code, Function
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import register, variable
from etwgpu.shaders.wgsl.storage import MAX_INDEX

THREADS = 64


def user_kernels(root: UserKernel, job: Job) -> list[Kernel]:
    user = root.code
    points = sym.product(root.grid)
    alone = user.threads == 1
    module = Module(
        job.target, THREADS if alone else user.threads, sym.ceil_div(points, THREADS) if alone else points
    )
    code = Code(module)
    if alone:
        point = code.define("point", points, f"group * {THREADS} + thread")
        code.line(f"if (point >= {module.size(points)}) {{ return; }}")
    else:
        point = sym.index("group", points)
    parameters = {"thread: i32": "0" if alone else "thread"}

    def add_vector(name: str, sizes: Index) -> None:
        if sizes:
            parameters[f"{name}: array<i32, {len(sizes)}>"] = f"array({', '.join(map(code.index, sizes))})"

    add_vector("index", shapes.unflatten(point, root.grid))
    for name, value in root.given:
        if isinstance(value, Tensor):
            _declare_reader(name, value, job, module, user.op)
            add_vector(f"{name}_shape", value.shape)
        else:
            dtype = _as_seen(expr.type_of(value))
            parameters[f"{name}: {register(dtype)}"] = code.value(expr.of(value, dtype))
    _declare_store(root, job, module)
    module.declarations(_numbered(user, "header", user.header))
    module.declarations(
        f"fn user_body({', '.join(parameters)}) {{ // {user.op}, the names of its arguments\n"
        f"{_numbered(user, 'body', user.body)}\n}} // {user.op}, the end of its body"
    )
    code.line(f"user_body({', '.join(parameters.values())});")
    zeros = each_element(job, "map", lambda _: expr.const(0, root.dtype))
    return [zeros, replace(job.kernel(module, code.text(), user.op), user_op=user.op)]


def _numbered(user: UserCode, part: str, text: str) -> str:
    """Compilers quote the line of an error, and with it this comment."""
    lines = enumerate(text.splitlines(), 1)
    return "\n".join(f"{line} // {user.op}, line {number} of its {part}" for number, line in lines)


def _as_seen(dtype: DType) -> DType:
    """WGSL has no int64."""
    return I32 if dtype is I64 else widened(dtype)


def _checked_index(module: Module, what: str, shape: Index, *more: str) -> tuple[Function, Sequence[Expr]]:
    names = [f"i{dim}" for dim in range(len(shape))]
    code = Function(module, {}, [*(f"{name}: i32" for name in names), *more])
    return code, [
        expr.checked(
            variable(name, I32), size, f"{what} at index {{}} of dimension {dim}, which has size {{}}"
        )
        for dim, (name, size) in enumerate(zip(names, shape))
    ]


def _declare_reader(name: str, tensor: Tensor, job: Job, module: Module, op: str) -> None:
    code, index = _checked_index(module, f"{op} reads {name}", tensor.shape)
    value = expr.rewrite(tensor.at(*index), {}, job.read)
    if tensor.dtype is I64:
        message = f"{op}: {name} has the value {{}}, but a kernel takes integers below {{}}"
        value = expr.after(expr.checked(value, MAX_INDEX, message, wrap=True), value)
    dtype = _as_seen(tensor.dtype)
    code.line(f"return {code.values([value.to(dtype)])[0]};")
    code.declare(f"{name}_at", register(dtype))


def _declare_store(root: UserKernel, job: Job, module: Module) -> None:
    dtype = _as_seen(root.dtype)
    code, checked = _checked_index(module, f"{root.code.op} stores", root.shape, f"value: {register(dtype)}")
    code.values(checked)
    index = tuple(expr.as_index(position, size) for position, size in zip(checked, root.shape))
    code.store({job.storage(root): [(index, variable("value", dtype).to(root.dtype))]})
    code.declare("store")
