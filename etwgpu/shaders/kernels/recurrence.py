"""The kernel of Recurrence: a workgroup for each sequence, in which a team sums a unit's gates."""

import functools
import operator

from etwgpu.ir import expr, sym
from etwgpu.ir.primitives import Recurrence
from etwgpu.ir.promotion import F32
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Family, Kernel
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import variable
from etwgpu.shaders.wgsl.teams import Teams, power_of_two


def recurrence_kernels(root: Recurrence, job: Job) -> list[Kernel]:
    batch, entries, states, units = root.shape
    steps = entries - 1
    gates = int(root.weights.shape[0])
    target = job.target
    # The members of a team read a line of the cache between them, where they can add up without a barrier.
    size = 1 if target.software else min(max(target.subgroup, 1), 8)
    teams = Teams(max(power_of_two(sym.typical(units) * size, min(target.max_threads, 1024)), 32), size)
    run = next(n for n in (16 if size == 1 else 4, 4, 2, 1) if sym.divides(n, units))
    chunks = units // run
    history = job.storage(root)
    module = Module(target, teams.threads, batch)
    code = Code(module)
    sequence = sym.index("group", batch)

    with code.loop("own", "thread", code.index(units), teams.threads):
        own = sym.index("own", units)
        for n in range(int(states)):
            code.store({history: [((sequence, 0, n, own), job.read(root.initial, (sequence, n, own)))]})
    with code.loop("moment", "0", code.index(steps)):
        moment = code.loop_index("moment", steps)
        code.line(module.barrier("storage"))
        with code.loop("block", "0", code.index(teams.groups(units))):
            unit = teams.enter(code, units, "block")
            before = [history.load((sequence, moment, n, unit)) for n in range(int(states))]
            terms = [job.read(term, (sequence, moment, unit)) for term in root.terms]
            code.values([*before, *terms])
            for gate in range(gates):
                code.line(f"var total{gate} = 0.0f;")
            with code.loop("chunk", "member", code.index(chunks), teams.size):
                ks = [code.loop_index("chunk", chunks) * run + n for n in range(run)]
                for gate in range(gates):
                    products = (
                        history.load((sequence, moment, 0, k)) * job.read(root.weights, (gate, unit, k))
                        for k in ks
                    )
                    code.line(f"total{gate} += {code.values([functools.reduce(operator.add, products)])[0]};")
            totals = teams.combine(code, "add", [variable(f"total{gate}", F32) for gate in range(gates)])
            with code.block("if (live && member == 0)"):
                for n, update in enumerate(root.update):
                    value = expr.applied(update, [*totals, *before, *terms])
                    code.store({history: [((sequence, moment + 1, n, unit), value)]})
    return [
        job.kernel(
            module,
            code.text(),
            f"recurrence {teams.threads}/{teams.size}",
            family=Family("recurrence"),
            flops=2 * batch * steps * root.weights.numel,
            iterations=steps * (teams.groups(units) * (sym.ceil_div(chunks, teams.size) + 2) + 2),
        )
    ]
