"""Finds accesses outside an array, which a software driver clamps in silence and a GPU on Dawn does not."""

import contextlib
import dataclasses
import re

import numpy as np

from etwgpu.runtime.gpu.driver import Commands, Usage

_RECORDER = """
@group(0) @binding({binding}) var<storage, read_write> stray: array<atomic<u32>, 4>;
fn watched(at: u32, count: u32, name: u32) -> u32 {{
    if (at >= count) {{
        atomicStore(&stray[0], name);
        atomicStore(&stray[1], at);
        atomicStore(&stray[2], count);
    }}
    return at;
}}
"""
_ARRAY = re.compile(r"var<(storage|workgroup)[^>]*> (\w+): array<.*?(?:, (\d+)u?)?>;")


def _watch(source, name, count, number):
    """Passes each index of the array `name` through `watched`."""
    for found in reversed(list(re.finditer(rf"(?<![\w.]){name}\[", source))):
        start = end = found.end()
        while source.count("]", start, end + 1) <= source.count("[", start, end + 1):
            end = source.index("]", end + 1)
        source = f"{source[:start]}watched(u32({source[start:end]}), {count}, {number}u){source[end:]}"
    return source


class Watcher:
    """Gives each shader of a device one more binding, in which it records a stray access."""

    def __init__(self, device):
        self.device = device
        self.record = device.driver.buffer(16)
        self.arrays = [None]
        self._slots = {}
        self._compile = device.compile
        self._group = device.driver.group

    @contextlib.contextmanager
    def watching(self):
        """Fails if a shader that was compiled meanwhile leaves an array."""
        device = self.device
        device.compile = self.compile
        device.driver.group = self.group
        try:
            yield
        finally:
            del device.compile
        with device.use():
            device.driver.read(self.record, words := np.empty(16, np.uint8))
            device.driver.run(Commands(clears=[self.record]))
        number, at, count, _ = words.view(np.int32)
        assert not number, f"Element {at} of {count} was accessed, in {self.arrays[number]}"

    def compile(self, shader, has_params):
        slot = len(shader.writes)
        if slot == self.device.driver.limits["max-storage-buffers-per-shader-stage"]:
            return self._compile(shader, has_params)
        source = shader.source.replace(f"@binding({slot})", f"@binding({slot + 1})")
        for _, name, count in _ARRAY.findall(source):
            self.arrays.append(f"{name} of\n{shader.source}")
            source = _watch(
                source, name, f"{count}u" if count else f"arrayLength(&{name})", len(self.arrays) - 1
            )
        source += _RECORDER.format(binding=slot)
        watched = dataclasses.replace(shader, source=source, writes=(*shader.writes, True))
        self._slots[self.device._layouts(watched.writes, has_params)] = slot
        return self._compile(watched, has_params)

    def group(self, layout, bindings):
        slot = self._slots.get(layout)
        if slot is not None and sum(buffer.usage is Usage.STORAGE for buffer, _, _ in bindings) == slot:
            bindings = [*bindings[:slot], (self.record, 0, 16), *bindings[slot:]]
        return self._group(layout, bindings)
