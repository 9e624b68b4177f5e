"""The kernel of Greedy: one workgroup, which takes the items in blocks, a thread for each.

A thread tests its item against all that earlier blocks have kept, and notes its conflicts within the block
as bits. Only the walk over those bits is left to a single thread.
"""

import functools
import operator

from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Greedy
from etwgpu.ir.promotion import I32
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import variable

BLOCK = 256
WORDS = BLOCK // 32
# How many kept items a thread tests at a step, so that their loads wait together.
AT_ONCE = 8


def greedy_kernels(root: Greedy, job: Job) -> list[Kernel]:
    count = root.numel - 1
    blocks = sym.ceil_div(count, BLOCK)
    result = job.storage(root)
    module = Module(job.target, BLOCK, 1)
    # For each item: its words of conflicts, and then whether it is still in the running.
    notes = module.workgroup_array("notes", "u32", 4, BLOCK * (WORDS + 1))
    code = Code(module)

    def fields(item: Size) -> list[Expr]:
        return [job.read(field, (item,)) for field in root.fields]

    def store(position: Size, value: str) -> None:
        code.store({result: [((position,), variable(code.snapshot(value), I32))]})

    with code.block("if (thread == 0)"):
        store(0, "0i")
    with code.loop("block", "0", code.index(blocks)):
        code.line(module.barrier("storage"))
        code.line(f"var kept = {code.value(result.load((0,)))};")
        code.line(f"let first = block * {BLOCK};")
        code.line(f"var is_free = first + thread < {code.index(count)};")
        own = fields(code.define("item", count, f"min(first + thread, {code.index(count - 1)})"))
        code.values(own)

        def conflict(earlier: Size) -> Expr:
            return expr.applied(root.conflict, [*fields(earlier), *own])

        with code.block(f"for (var start = 0; start < kept && is_free; start += {AT_ONCE})"):
            turns = [code.define(f"turn{n}", count, f"min(start + {n}, kept - 1)") for n in range(AT_ONCE)]
            rivals = (expr.as_index(result.load((turn + 1,)), count) for turn in turns)
            code.line(
                f"is_free = !{code.values([functools.reduce(operator.or_, map(conflict, rivals))])[0]};"
            )
        with code.loop("word", "0", str(WORDS)):
            code.line("var found = 0u;")
            with code.block("for (var bit = 0; bit < 32 && word * 32 + bit < thread && is_free; bit++)"):
                rival = code.define("rival", count, "first + word * 32 + bit")
                code.line(f"found |= u32({code.values([conflict(rival)])[0]}) << u32(bit);")
            code.line(f"{notes}[thread * {WORDS + 1} + word] = found;")
        code.line(f"{notes}[thread * {WORDS + 1} + {WORDS}] = u32(is_free);")
        code.barrier()
        code.line(module.barrier("storage"))
        with code.block("if (thread == 0)"):
            for word in range(WORDS):
                code.line(f"var taken{word} = 0u;")
                with code.loop("bit", "0", "32"):
                    code.line(f"let note = ({32 * word} + bit) * {WORDS + 1};")
                    clashes = " | ".join(f"({notes}[note + {n}] & taken{n})" for n in range(word + 1))
                    with code.block(f"if ({notes}[note + {WORDS}] != 0u && ({clashes}) == 0u)"):
                        code.line(f"taken{word} |= 1u << u32(bit);")
                        code.line("kept++;")
                        store(code.define("place", count + 1, "kept"), f"first + {32 * word} + bit")
            store(0, "kept")
        code.barrier()
    iterations = blocks * (sym.ceil_div(count, 2 * AT_ONCE) + 2 * BLOCK + 4 * WORDS)
    return [job.kernel(module, code.text(), "greedy", iterations=iterations)]
