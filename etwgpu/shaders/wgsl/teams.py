"""Threads of a workgroup that combine their partial results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, I32
from etwgpu.ir.sym import Size
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.routine import SUBGROUPS
from etwgpu.shaders.wgsl.scalars import register, register_bytes, suffix, variable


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
        if values[0].dtype is BOOL:
            # A shuffle takes no bool, and NVIDIA's driver loses those in workgroup memory.
            return [total.to(BOOL) for total in self.combine(code, op, [value.to(I32) for value in values])]
        # How many members each value stands for so far.
        done = 1
        while done < self.size and 2 * done * self.stride <= code.module.target.subgroup:
            values = _shuffled(code, op, values, done * self.stride)
            done *= 2
        while done < self.size:
            fan = min(8, self.size // done)
            values = self._exchanged(code, op, values, fan, done * self.stride)
            done *= fan
        code.values(values)
        return list(values)

    def _exchanged(self, code: Code, op: str, values: Sequence[Expr], fan: int, gap: int) -> list[Expr]:
        """Combines each value with those of `fan` threads, `gap` apart, through workgroup memory."""
        dtype = values[0].dtype
        room = code.module.workgroup_array(
            f"partial_{suffix(dtype)}_{len(values)}",
            register(dtype),
            register_bytes(dtype),
            self.threads * len(values),
        )
        names = code.values(values)
        code.barrier()
        for n, name in enumerate(names):
            code.line(f"{room}[thread + {n * self.threads}] = {name};")
        code.barrier()
        first = code.let(f"thread & ~{(fan - 1) * gap}")
        merged = []
        for n in range(len(values)):
            parts = [code.snapshot(f"{room}[{first} + {n * self.threads + j * gap}]") for j in range(fan)]
            terms = (variable(part, dtype) for part in parts)
            merged.append(functools.reduce(lambda a, b: expr.apply(op, a, b), terms))
        return merged


def _shuffled(code: Code, op: str, values: Sequence[Expr], gap: int) -> list[Expr]:
    """Combines each value with that of the thread `gap` away in the subgroup."""
    code.module.features.add(SUBGROUPS)
    others = [code.let(f"subgroupShuffleXor({code.value(value)}, {gap}u)") for value in values]
    return [expr.apply(op, value, variable(other, value.dtype)) for value, other in zip(values, others)]
