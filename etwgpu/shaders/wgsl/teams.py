"""Threads of a workgroup that combine their partial results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, I32
from etwgpu.ir.sym import Size
from etwgpu.shaders.wgsl.function import Code, register, suffix, variable


def power_of_two(least: float, most: int) -> int:
    """The first power of two from `least` on, or `most`."""
    return min(1 << max(int(-(-least // 1)) - 1, 0).bit_length(), most)


@dataclass(frozen=True)
class Teams:
    """Teams of `size` threads, `stride` apart, in a workgroup of `threads`. All are powers of two."""

    threads: int
    size: int
    stride: int = 1

    @property
    def count(self) -> int:
        return self.threads // self.size

    def enter(self, code: Code, tasks: Size, group: str = "group") -> Size:
        """Gives each team one of `tasks`, and defines `member`, the thread's number in its team.

        Surplus teams must reach the barriers too. They repeat the last task, with `live` false.
        """
        team = f"thread / {self.size * self.stride} * {self.stride} + thread % {self.stride}"
        code.line(f"let member = thread / {self.stride} % {self.size};")
        code.line(f"let team = {group} * {self.count} + {team};")
        code.line(f"let live = team < {code.index(tasks)};")
        return code.define("task", tasks, f"min(team, {code.index(tasks - 1)})")

    def groups(self, tasks: Size) -> Size:
        return sym.ceil_div(tasks, self.count)

    def combine(self, code: Code, op: str, values: Sequence[Expr]) -> list[Expr]:
        """Each value under `op` over the team, for all its members. Control flow must be uniform."""
        dtype, done = values[0].dtype, 1
        if dtype is BOOL:
            # A shuffle takes no bool, and NVIDIA's driver loses those in workgroup memory.
            return [total.to(BOOL) for total in self.combine(code, op, [value.to(I32) for value in values])]
        subgroup = code.module.job.target.subgroup
        while done < self.size and 2 * done * self.stride <= subgroup:
            others = (f"subgroupShuffleXor({code.value(v)}, {done * self.stride}u)" for v in values)
            values = [expr.apply(op, v, variable(code.let(o), dtype)) for v, o in zip(values, others)]
            done *= 2
        room = f"partial_{suffix(dtype)}_{len(values)}"
        while done < self.size:
            fan, gap = min(8, self.size // done), done * self.stride
            code.module.declare(
                f"var<workgroup> {room}: array<{register(dtype)}, {self.threads * len(values)}>;"
            )
            names = code.values(values)
            code.line("workgroupBarrier();")
            for n, name in enumerate(names):
                code.line(f"{room}[thread + {n * self.threads}] = {name};")
            code.line("workgroupBarrier();")
            first, merged = code.let(f"thread & ~{(fan - 1) * gap}"), []
            for n in range(len(values)):
                parts = [next(code.module.names) for _ in range(fan)]
                for j, part in enumerate(parts):
                    code.line(f"let {part} = {room}[{first} + {n * self.threads + j * gap}];")
                terms = (variable(part, dtype) for part in parts)
                merged.append(functools.reduce(lambda a, b: expr.apply(op, a, b), terms))
            values, done = merged, done * fan
        code.values(values)
        return list(values)
