"""A Driver that runs naga's output for Metal on the CPU, compiled by clang with fast-math as Metal's is."""

import ctypes
import itertools
import re
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import driver
from etwgpu.runtime.gpu.device import _DEFAULT_LIMITS, Device
from tests.foreign import compilers

# The start files of fast-math would turn off subnormal numbers in the whole process.
FLAGS = ["-O2", "-ffast-math", "-march=native", "-fno-strict-aliasing", "-fPIC", "-shared", "-nostartfiles"]
BUILTINS = {
    "threadgroup_position_in_grid": "cell",
    "threadgroups_per_grid": "grid",
    "thread_index_in_threadgroup": "number",
    "threads_per_simdgroup": "32u",
}
LAUNCHER = """
extern "C" void run_workgroup(void (*)(unsigned), unsigned);
static void **bound;
static metal::uint3 cell, grid;
{shared}
extern "C" void launch(void **buffers, uint x, uint y) {{
    bound = buffers;
    grid = metal::uint3(x, y, 1u);
    for (uint group = 0; group < x * y; group++) {{
        cell = metal::uint3(group % x, group / x, 0u);
        run_workgroup([](uint number) {{ main_({arguments}); }}, {threads});
    }}
}}"""


def launcher(wgsl, text):
    """Calls the kernel, which takes only the bindings that it uses, under their names in WGSL."""
    bindings = {name: n for n, name in re.findall(r"@binding\((\d+)\) var<[^>]*> (\w+)", wgsl)}
    threads, parameters = re.search(
        r"threadgroup\((\d+)\)\]\] kernel void main_\((.*?)\n\) \{", text, re.S
    ).groups()
    shared = []
    arguments = []
    for parameter in parameters.split("\n,"):
        kind, name, attribute = re.fullmatch(r"\s*(.*?)&? (\w+)(?: \[\[(.*)\]\])?", parameter).groups()
        if attribute in BUILTINS:
            arguments.append(BUILTINS[attribute])
        elif (number := bindings.get(name.rstrip("_"))) is not None:
            arguments.append(f"*({kind} *)bound[{number}]")
        else:
            shared.append(f"static {kind} {name} = {{}};")
            arguments.append(name)
    return LAUNCHER.format(shared="\n".join(shared), arguments=", ".join(arguments), threads=threads)


class FastMath(driver.Driver):
    """A submit runs at once, so a buffer is always as good as mapped."""

    name = "clang with fast-math"
    submission = 0

    def __init__(self, limits):
        self.limits = limits
        self.folder = tempfile.TemporaryDirectory()
        self.numbers = itertools.count()
        self.fibers = Path(self.folder.name, "workgroup.so")
        compilers.run(["clang", "-shared", "-fPIC", compilers.HERE / "workgroup.c", "-o", self.fibers])
        super().__init__()

    def _buffer(self, size, usage):
        return driver.GPUBuffer(np.zeros(size, np.uint8), size, usage)

    def put(self, buffer, offset, data):
        buffer.raw[offset : offset + data.nbytes] = np.ravel(data).view(np.uint8)

    _write = put

    def view(self, buffer):
        return buffer.raw

    def layout(self, writes, has_params):
        return driver.Layout(None)

    def pipeline(self, shader, layout):
        library = Path(self.folder.name, f"{next(self.numbers)}.so")
        try:
            text = compilers.as_cpp(shader.source)
            command = [*compilers.clang(), *FLAGS, "-", "-x", "none", self.fibers, "-o", library]
            compilers.run(command, text + launcher(shader.source, text))
        except compilers.Refused as error:
            raise DeviceError(str(error)) from None
        return driver.Pipeline(ctypes.CDLL(library).launch, layout)

    def group(self, layout, bindings):
        return driver.BindGroup([buffer.raw[offset:] for buffer, offset, _ in bindings])

    def _encode(self, pieces):
        return driver.Encoded(pieces)

    def _submit(self, encoded):
        for piece in (piece for each in encoded for piece in each.raw):
            for buffer in piece.clears:
                buffer.raw[:] = 0
            self._copy(piece.before)
            for pipeline, group, x, y in piece.launches:
                pipeline.raw((ctypes.c_void_p * len(group.raw))(*(a.ctypes.data for a in group.raw)), x, y)
            self._copy(piece.after)
        self.submission += 1

    def _copy(self, copies):
        for source, start, target, at, size in copies:
            self.put(target, at, source.raw[start : start + size])

    def _nothing(self, *arguments):
        pass

    seal = sweep = map = wait = unmap = abandon = _stamp = _tick = _nothing


class Adapter(driver.Adapter):
    driver = "wgpu"

    def open(self, features, limits):
        return FastMath(self.limits)


@cache
def device():
    """It passes for Apple silicon."""
    compilers.require_tools()
    info = {"device": "clang", "backend_type": "Metal", "adapter_type": "IntegratedGPU"}
    limits = _DEFAULT_LIMITS | {"max-compute-workgroup-storage-size": 32 << 10}
    opened = Device(Adapter(info, frozenset({"shader-f16", "subgroup"}), limits, 32), portable=False)
    assert not opened.turned_off
    return opened
