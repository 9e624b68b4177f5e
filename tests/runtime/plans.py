"""Plans written out in full, so that the players are tested apart from the planner."""

from itertools import pairwise

import numpy as np

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, TensorType
from etwgpu.plan.plan import Buffer, Check, Dispatch, Plan, Port, Readback, Shader

N = sym.symbol("n", 0)
PAGE = 128 << 20


def shader(names, body, kind="f32", width=64):
    """Runs `body` for each `i` below the first parameter. Capital names are writable."""
    lines = [
        f"@group(0) @binding({i}) var<storage, {'read_write' if name.isupper() else 'read'}> "
        f"{name}: array<{kind}>;"
        for i, name in enumerate(names)
    ]
    source = f"""{" ".join(lines)}
    @group(0) @binding({len(names)}) var<uniform> p: array<vec4i, 1>;
    @compute @workgroup_size({width})
    fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {{
        let i = i32(id.y * grid.x * {width}u + id.x);
        if (i < p[0].x) {{ {body} }}
    }}"""
    return Shader(source, tuple(name.isupper() for name in names), trusted=True)


def over(n, shader, *buffers, extra=()):
    return Dispatch(
        shader, buffers, (n, *extra), sym.ceil_div(n, 64), label=f"shader {shader}", traffic=8 * n
    )


def vector(n, *buffers, dtype=DType.float32):
    return Port(dtype, (n,), buffers)


def vector_graph(size=N):
    return Graph([InputSpec(0, "x", TensorType(DType.float32, (size,)))])


def chain(length=1, n=N, width=64):
    """x + length, in as many dispatches; then the size of x, and three constants."""
    path = [0, *(2 + i % 2 for i in range(length - 1)), 1]
    return Plan(
        PAGE,
        [Buffer(kind, 4 * n) for kind in ("input", "output", "scratch", "scratch")],
        [shader("xY", "Y[i] = x[i] + 1.0;", width=width)],
        steps=[Dispatch(0, pair, (n,), sym.ceil_div(n, width), flops=n) for pair in pairwise(path)],
        inputs=[vector(n, 0)],
        outputs=[vector(n, 1), n, True, 2.5, None],
    )


def paged(segment):
    """x + 1 for up to three segments."""
    counts = [sym.clamp(N - i * segment // 4, 0, segment // 4) for i in range(3)]
    return Plan(
        segment,
        [Buffer(kind, 4 * count) for kind in ("input", "output") for count in counts],
        [shader("xY", "Y[i] = x[i] + 1.0;")],
        steps=[over(count, 0, i, 3 + i) for i, count in enumerate(counts)],
        inputs=[vector(N, 0, 1, 2)],
        outputs=[vector(N, 3, 4, 5)],
        guards=[3 * segment // 4 >= N],
    )


def accumulate(n=4):
    """total += x * w * w, where setup squares w. It returns the total."""
    return Plan(
        PAGE,
        [
            Buffer("input", 4 * n),
            Buffer("weight", 4 * n, key="w"),
            Buffer("derived", 4 * n, key="squares"),
            Buffer("state", 4 * n, key="start", name="total"),
        ],
        [shader("wY", "Y[i] = w[i] * w[i];"), shader("xwY", "Y[i] += x[i] * w[i];")],
        setup=[over(n, 0, 1, 2)],
        steps=[over(n, 1, 0, 2, 3)],
        inputs=[vector(n, 0)],
        outputs=[vector(n, 3)],
    )


def accumulate_data(n=4):
    return {"w": np.arange(n, dtype="f"), "start": np.full(n, 100, "f")}


def positives():
    """The positive int32s of x, repeated 50 times. A value below -9 is a fault."""
    count = sym.symbol("count", 0)
    pick = """if (i == 0) {
        var found = 0;
        for (var j = 0; j < p[0].y; j++) {
            if (x[j] > 0) { K[found] = x[j]; found++; }
            if (x[j] < -9) { S[0] = 1; S[1] = x[j]; S[2] = -1; }
        }
        C[0] = found; C[1] = 0;
    }"""
    return Plan(
        PAGE,
        [
            Buffer("input", 4 * N),
            Buffer("scratch", 4 * sym.max(N, 1000 * count)),
            Buffer("output", 8),
            Buffer("status", 16),
            Buffer("output", 200 * count),
        ],
        [shader("xKCS", pick, "i32"), shader("kY", "Y[i] = k[i % p[0].y];", "i32")],
        steps=[
            over(1, 0, 0, 1, 2, 3, extra=(N,)),
            Readback("count", 2),
            over(50 * count, 1, 1, 4, extra=(count,)),
        ],
        inputs=[vector(N, 0, dtype=DType.int32)],
        outputs=[vector(50 * count, 4, dtype=DType.int32), count],
        checks=[Check(1 - sym.eq(count, 7), "found {} of {}, which is unlucky", (count, N))],
        faults=[Check(1, "{x}: {} is too low among {} values", (N,))],
    )


def ledger(most=100):
    """Adds x to a total of four int32s, reads x[0] back, then doubles the total and returns it.

    Below 0, x[1] is a fault of the first stage and x[2] of the second. An x[0] of 7 fails a check, and
    one above `most` a guard.
    """
    first = sym.symbol("first", 0)
    fault = "if (x[{0}] < 0) {{ S[0] = 1; S[1] = x[{0}]; S[2] = -1; }}"
    add = "O[i] = T[i]; T[i] += x[i]; C[0] = x[0]; C[1] = 0;" + fault.format(1)
    double = "O[i] = T[i]; T[i] *= 2;" + fault.format(2)
    return Plan(
        PAGE,
        [
            Buffer("input", 16),
            Buffer("state", 16, name="total"),
            Buffer("scratch", 16 + 4096 * first),
            Buffer("scratch", 16),
            Buffer("output", 8),
            Buffer("status", 16),
        ],
        [shader("xTOCS", add, "i32"), shader("xTOS", double, "i32"), shader("oT", "T[i] = o[i];", "i32")],
        steps=[over(4, 0, 0, 1, 2, 4, 5), Readback("first", 4), over(4, 1, 0, 1, 3, 5)],
        undo=[[over(4, 2, 2, 1, extra=(1,))], [over(4, 2, 3, 1, extra=(first,))]],
        inputs=[vector(4, 0, dtype=DType.int32)],
        outputs=[vector(4, 1, dtype=DType.int32)],
        checks=[Check(1 - sym.eq(first, 7), "7 is unlucky")],
        guards=[most >= first],
        faults=[Check(1, "{} is negative")],
    )


def counter():
    """Adds x to the first elements of a total of 256, and returns the total."""
    return Plan(
        PAGE,
        [Buffer("input", 4 * N), Buffer("state", 1024, name="total")],
        [shader("xT", "T[i] += x[i];")],
        steps=[over(N, 0, 0, 1)],
        inputs=[vector(N, 0)],
        outputs=[vector(256, 1)],
    )
