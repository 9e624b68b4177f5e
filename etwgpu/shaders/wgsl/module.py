"""One shader in the making: its bindings, parameters and functions."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from etwgpu.ir import sym
from etwgpu.ir.expr import Index
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job, Kernel
from etwgpu.shaders.wgsl import library, storage
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.storage import Storage


class Module:
    """Runs as `groups` workgroups of `threads`, and only where the condition `when` holds."""

    def __init__(self, job: Job, threads: int, groups: Size, when: Size = 1) -> None:
        self.job, self.threads, self.groups, self.when = job, threads, groups, when
        self.names = (f"v{n}" for n in itertools.count())
        self.gathers = False
        self.body = ""
        self.declarations: dict[str, None] = {}
        self._accesses: dict[Storage, set[tuple[str, int]]] = {}
        self._params: dict[Size, int] = {}

    def size(self, size: Size) -> str:
        """A size without indices: a literal, or a parameter that the player keeps current."""
        if isinstance(size, int):
            return f"{size:d}i" if 0 <= size < 2**31 else f"i32({(size + 2**31) % 2**32 - 2**31})"
        slot = self._params.setdefault(size, len(self._params))
        return f"sizes[{slot // 4}].{'xyzw'[slot % 4]}"

    def accessor(self, place: Storage, kind: str, width: int = 1) -> str:
        """The name of a function that `storage.declare` describes."""
        self._accesses.setdefault(place, set()).add((kind, width))
        return f"t{list(self._accesses).index(place)}_{kind}{width}"

    def fault(self, message: str, size: Size) -> int:
        faults = self.job.context.faults
        return faults.setdefault((message, size), len(faults) + 1)

    def declare(self, text: str) -> None:
        self.declarations[text] = None

    @contextmanager
    def function(
        self, name: str, values: str = "", returns: str = "", **extents: Size
    ) -> Iterator[tuple[Code, Index]]:
        """Declares a function of an index for each of `extents`, and of the WGSL parameters `values`."""
        code = Code(self)
        yield code, tuple(sym.index(*entry) for entry in extents.items())
        parameters = ", ".join([f"{index}: i32" for index in extents] + [values] * bool(values))
        self.declare(f"fn {name}({parameters}){returns and ' -> ' + returns} {{\n{code.text()}\n}}")

    def finish(self, label: str, body: str, flops: Size = 0) -> Kernel:
        """The kernel whose entry point runs `body`, with `group` and `thread` numbered from zero."""
        self.body = body
        main = library.render("main.wgsl", threads=self.threads, groups=self.size(self.groups), body=body)
        text = "\n".join([*self.declarations, main])
        text = "\n".join([*library.called_by(text), text])
        head, writes, binding = [], [], 0
        target = self.job.target
        for number, (place, accesses) in enumerate(self._accesses.items()):
            head.append(
                storage.declare(f"t{number}", binding, place.segments, target.segment_bytes, accesses)
            )
            writes.append(storage.writes(accesses))
            binding += place.segments
        places = list(self._accesses)
        if "&status[" in text:
            head.append(f"@group(0) @binding({binding}) var<storage, read_write> status: array<atomic<u32>>;")
            places, writes, binding = [*places, self.job.context.status], [*writes, True], binding + 1
        if self._params:
            vectors = -(-len(self._params) // 4)
            head.append(f"@group(0) @binding({binding}) var<uniform> sizes: array<vec4i, {vectors}>;")
        features = ["f16"] * ("<f16>" in text) + ["subgroups"] * (target.browser and "subgroup" in text)
        return Kernel(
            "\n".join([*(f"enable {feature};" for feature in features), *head, text]),
            tuple(places),
            tuple(writes),
            tuple(self._params),
            sym.where(self.when, self.groups, 0),
            label,
            flops,
            # On a CPU driver a stray access would end the process.
            trusted=not (self.gathers or target.software),
            problem=self.job.problem,
            features=tuple(
                name for name, sign in (("shader-f16", "<f16>"), ("subgroups", "subgroup")) if sign in text
            ),
            module=self,
        )

    def fill(self, label: str, template: str, flops: Size = 0, **values: Any) -> Kernel:
        """`finish` with a template as the body, in which `size(...)` writes a size."""
        return self.finish(label, library.render(template, size=self.size, **values), flops)
