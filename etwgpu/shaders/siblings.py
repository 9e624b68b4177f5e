"""Horizontal fusion: independent kernels run as one dispatch, each in its own range of workgroups."""

from collections.abc import Sequence

from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.shaders.kernel import Family, Kernel
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.printer import print_shader
from etwgpu.shaders.wgsl.storage import Storage

# A kernel with more workgroups than this fills a GPU alone, and its launch costs little beside it.
MAX_GROUPS = 1024
MAX_TILES = 256
MAX_PARTS = 16
# Text takes time to compile, and a kernel that is merged can no longer share a shader with its like.
MAX_TEXT = 600_000


def _family(kernel: Kernel) -> Family | None:
    """Its family, if it stands to gain from sharing a dispatch."""
    family = kernel.family
    routine = kernel.routine
    if family and family.kind == "light":
        return family if sym.low(routine.groups) <= MAX_GROUPS else None
    if family and family.kind == "tiled":
        gains = sym.typical(routine.groups) <= MAX_TILES or kernel.has_partners
        return family if gains and not routine.target.software else None
    return family


def stays_alone(kernel: Kernel) -> bool:
    """A guess, made before its neighbours are known."""
    family = _family(kernel)
    return family is None or (family.kind == "tiled" and not kernel.has_partners)


def fit_together(kernels: Sequence[Kernel]) -> bool:
    family = _family(kernels[0])
    routines = [kernel.routine for kernel in kernels]
    if family is None or len(kernels) > MAX_PARTS or len({routine.when for routine in routines}) > 1:
        return False
    if any(_family(kernel) != family for kernel in kernels):
        return False
    target = routines[0].target
    threads = max(routine.threads for routine in routines)
    storages = {storage for kernel in kernels for storage in kernel.storages}
    arrays = {array for routine in routines for array in routine.arrays}
    return (
        # Several small workgroups can run as one large one only if their threads never meet.
        all(routine.threads == threads or not routine.threads_meet for routine in routines)
        and sum(storage.segments for storage in storages) <= target.max_bindings
        and sum(array.itemsize * array.count for array in arrays) <= target.max_workgroup_bytes
        and sum(len(kernel.source) for kernel in kernels) <= MAX_TEXT
    )


def merged(kernels: Sequence[Kernel], status: Storage) -> Kernel:
    first = kernels[0].routine
    threads = max(kernel.routine.threads for kernel in kernels)
    counts = [sym.ceil_div(k.routine.groups, threads // k.routine.threads) for k in kernels]
    module = Module(first.target, threads, sym.total(counts), first.when)
    calls = []
    start: Size = 0
    for number, (kernel, count) in enumerate(zip(kernels, counts)):
        part = module.include(kernel.routine, kernel.storages, f"part{number}")
        group = f"(group - {module.size(start)})"
        thread = "thread"
        if (own := kernel.routine.threads) != threads:
            group = f"{group} * {threads // own} + thread / {own}"
            thread = f"thread % {own}"
        start += count
        calls.append(f"if (group < {module.size(start)}) {{ {part}({group}, {thread}); }}")
    routine = module.finish("    " + "\n    else ".join(calls))
    fault_numbers = {fault: n for kernel in kernels for fault, n in kernel.fault_numbers.items()}
    return Kernel(
        routine=routine,
        source=print_shader(routine, module.storages, fault_numbers),
        storages=(*module.storages, status) if routine.faults else module.storages,
        fault_numbers=fault_numbers,
        label=" + ".join(dict.fromkeys(kernel.label for kernel in kernels)),
        flops=sym.total(kernel.flops for kernel in kernels),
        family=None,
        has_partners=False,
        choices=tuple(choice for kernel in kernels for choice in kernel.choices),
        guards=tuple(guard for kernel in kernels for guard in kernel.guards),
    )
