"""Runs kernels that do not depend on each other as one dispatch, each in its own range of workgroups."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from etwgpu.ir import sym
from etwgpu.shaders.job import Kernel
from etwgpu.shaders.wgsl.module import Module

# A kernel with more workgroups than this fills a GPU alone, and its launch costs little beside it.
MAX_GROUPS = 1024
MAX_TILES = 256
MAX_PARTS = 16
# Text takes time to compile, and a kernel that is merged can no longer share a shader with its like.
MAX_TEXT = 600_000

_FUNCTION = re.compile(r"^fn (\w+)", re.MULTILINE)
_ARRAY = re.compile(r"var<workgroup> (\w+): array<([\w<>]+), (\d+)>;")
_OUTER = re.compile(r"\bt(\d+)_([a-z]+)(\d)\b|\bsizes\[(\d+)\]\.([xyzw])")


def _has_partners(product: Kernel) -> bool:
    """Whether other products share its left operand. Its tile was then chosen for all of them at once."""
    job = product.module.job
    return job.columns > sym.typical(job.space[-1])


def _family(kernel: Kernel) -> str | None:
    """Kernels of one family need about as many registers, so that none slows another."""
    kind, module = kernel.label.partition(" ")[0], kernel.module
    if kind in ("map", "scatter", "reduce") or kernel.label == "matmul sum":
        return "light" if sym.low(module.groups) <= MAX_GROUPS else None
    if kind == "matmul" and not module.job.target.software:
        few = sym.typical(module.groups) <= MAX_TILES
        return kernel.label.partition("/")[0] if few or _has_partners(kernel) else None
    return kind if kind == "gemv" else None


def stays_alone(kernel: Kernel) -> bool:
    """A guess, made before its neighbours are known."""
    family = _family(kernel)
    return family is None or (family.startswith("matmul") and not _has_partners(kernel))


def _is_loose(kernel: Kernel) -> bool:
    """Whether its threads never meet, so that several of its workgroups fit in a larger one."""
    return "workgroupBarrier" not in kernel.source and "subgroup" not in kernel.source


def fit_together(kernels: Sequence[Kernel]) -> bool:
    first, target = kernels[0], kernels[0].module.job.target
    alike = all(k.module.when == first.module.when and _family(k) == _family(first) for k in kernels)
    if not alike or len(kernels) > MAX_PARTS or _family(first) is None:
        return False
    threads = max(kernel.module.threads for kernel in kernels)
    arrays = {found for kernel in kernels for found in _ARRAY.findall(kernel.source)}
    shared = sum(int(count) * 4 * int(kind[3] if kind.startswith("vec") else 1) for _, kind, count in arrays)
    return (
        all(k.module.threads == threads or _is_loose(k) for k in kernels)
        and sum(storage.segments for storage in {s for k in kernels for s in k.storages})
        <= target.max_bindings
        and shared <= target.max_workgroup_bytes
        and sum(len(kernel.source) for kernel in kernels) <= MAX_TEXT
    )


def merged(kernels: Sequence[Kernel]) -> Kernel:
    first = kernels[0].module
    threads = max(kernel.module.threads for kernel in kernels)
    counts = [sym.ceil_div(k.module.groups, threads // k.module.threads) for k in kernels]
    module = Module(first.job, threads, sym.total(counts), first.when)
    module.gathers = any(kernel.module.gathers for kernel in kernels)
    calls, start = [], sym.total([])
    for number, (kernel, count) in enumerate(zip(kernels, counts)):
        module.declare(_adopted(kernel, module, f"_part{number}"))
        own, group, thread = kernel.module.threads, f"(group - {module.size(start)})", "thread"
        if own != threads:
            group, thread = f"{group} * {threads // own} + thread / {own}", f"thread % {own}"
        start += count
        calls.append(f"if (group < {module.size(start)}) {{ run_part{number}({group}, {thread}); }}")
    label = " + ".join(dict.fromkeys(kernel.label for kernel in kernels))
    whole = module.finish(label, "    " + "\n    else ".join(calls), sym.total(k.flops for k in kernels))
    return replace(whole, problem="\n".join(kernel.problem for kernel in kernels if kernel.problem))


def _adopted(kernel: Kernel, module: Module, suffix: str) -> str:
    """The kernel as a function with names of its own, which uses the bindings of `module`."""
    own = kernel.module
    start = f"let thread_number = u32(thread);\n    if (group >= {own.size(own.groups)}) {{ return; }}"
    text = "\n".join([*own.declarations, f"fn run(group: i32, thread: i32) {{\n    {start}\n{own.body}\n}}"])
    arrays, (first, *pieces) = _renamed(text, suffix)
    for array in arrays:
        module.declare(array)
    parts = [first]
    for storage, kind, width, vector, lane, after in zip(*[iter(pieces)] * 6):
        if storage:
            parts += module.accessor(kernel.storages[int(storage)], kind, int(width)), after
        else:
            parts += module.size(kernel.params[4 * int(vector) + "xyzw".index(lane)]), after
    return "".join(parts)


@lru_cache(maxsize=128)
def _renamed(text: str, suffix: str) -> tuple[list[str], list[str]]:
    """The declarations of its arrays, and the rest, split at each use of a binding."""
    names, arrays = {name: name + suffix for name in _FUNCTION.findall(text)}, []
    # A workgroup runs one kernel only, so equal arrays can be one. More memory would mean fewer workgroups.
    for name, kind, count in _ARRAY.findall(text):
        names[name] = re.sub(r"\W", "", f"{name}_{kind}_{count}")
        arrays.append(f"var<workgroup> {names[name]}: array<{kind}, {count}>;")
    text = re.sub(rf"\b({'|'.join(names)})\b", lambda match: names[match[1]], _ARRAY.sub("", text))
    return arrays, _OUTER.split(text)
