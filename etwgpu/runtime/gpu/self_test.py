"""Small shaders with known answers, one for each fast route that a driver may get wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etwgpu.plan.plan import Shader
from etwgpu.plan.target import MatrixShape
from etwgpu.runtime.gpu.driver import Commands, Driver, Pipeline

_TYPES = {"f16": np.float16, "f32": np.float32, "i8": np.int8, "i32": np.int32}
# A kernel counts on no more lanes than this.
_MOST_LANES = 32


class SelfTest(NamedTuple):
    """One workgroup makes `words` of results from `given`. `judge` gives 0 for wrong ones."""

    shader: Shader
    given: NDArray[Any]
    words: int
    judge: Callable[[NDArray[np.uint32]], int]

    def run(self, driver: Driver, pipeline: Pipeline) -> int:
        found = np.empty(self.words, np.uint32)
        buffers = [driver.buffer(self.given.nbytes), driver.buffer(found.nbytes)]
        driver.write(buffers[0], 0, self.given)
        group = driver.group(pipeline.layout, [(buffer, 0, buffer.size) for buffer in buffers])
        driver.run(Commands(launches=[(pipeline, group, 1, 1)]))
        driver.read(buffers[1], found.view(np.uint8))
        return self.judge(found)


def _shader(head: str, threads: int, body: str, element: str = "u32", builtins: str = "") -> Shader:
    source = f"""{head}
@group(0) @binding(0) var<storage, read> given: array<{element}>;
@group(0) @binding(1) var<storage, read_write> found: array<{element}>;

@compute @workgroup_size({threads})
fn main(@builtin(local_invocation_index) thread: u32, {builtins}) {{
{body}
}}"""
    return Shader(source, (False, True))


def _small_integers(*shape: int) -> NDArray[np.int64]:
    """Their products and sums are exact in every type."""
    return (np.arange(np.prod(shape)) ** 2 % 11 - 5).reshape(shape)


def _equals(expected: NDArray[Any]) -> Callable[[NDArray[np.uint32]], int]:
    return lambda found: int(np.array_equal(found.view(expected.dtype), expected.ravel()))


def subgroups(directive: str, threads: int, registers: int) -> SelfTest:
    """Its answer is how many neighbouring threads are neighbouring lanes of one subgroup.

    A compiler may choose a size for each shader, and takes its smallest for a small workgroup, or for a
    shader with many `registers`.
    """
    values = [f"v{n}" for n in range(registers)]
    lines = [
        *(f"var {name} = given[thread] + {n}u;" for n, name in enumerate(values)),
        "for (var round = 0u; round < given[0]; round++) {",
        *(f"{name} = {name} * {values[n - 1]} + round;" for n, name in enumerate(values)),
        "}",
        "var agreed = size;",
        f"for (var gap = {_MOST_LANES // 2}u; gap > 0u; gap /= 2u) {{",
        "let other = subgroupShuffleXor(thread, gap % size);",
        f"if (gap < {threads}u && other != (thread ^ gap)) {{ agreed = min(agreed, gap); }}",
        "}",
        "found[2u * thread] = agreed;",
        f"found[2u * thread + 1u] = {' ^ '.join(values)};",
    ]
    shader = _shader(directive, threads, "\n".join(lines), builtins="@builtin(subgroup_size) size: u32")

    def lanes(found: NDArray[np.uint32]) -> int:
        least = min(int(found[::2].min()), _MOST_LANES)
        return least if least > 1 else 0

    return SelfTest(shader, np.ones(threads, np.uint32), 2 * threads, lanes)


def half_floats() -> SelfTest:
    a, b, c = terms = _small_integers(3, 64, 2).astype(np.float16)
    body = """
    let a = vec2<f16>(unpack2x16float(given[thread]));
    let b = vec2<f16>(unpack2x16float(given[thread + 64u]));
    let c = vec2<f16>(unpack2x16float(given[thread + 128u]));
    found[thread] = pack2x16float(vec2f(fma(a, b, c)));"""
    return SelfTest(_shader("enable f16;", 64, body), terms, 64, _equals(a * b + c))


def packed_dots() -> SelfTest:
    a, b = terms = _small_integers(2, 64, 4) * 25
    body = "found[thread] = bitcast<u32>(dot4I8Packed(given[thread], given[thread + 64u]));"
    return SelfTest(_shader("", 64, body), terms.astype(np.int8), 64, _equals((a * b).sum(1, np.int32)))


def matrices(shape: MatrixShape) -> SelfTest:
    """A product from workgroup memory and back, as the kernels take it."""
    terms, sums, m, n, k, lanes = shape
    factors = _small_integers(m + n, k)
    given = factors.astype(_TYPES[terms])
    expected = (factors[:m] @ factors[m:].T).astype(_TYPES[sums])
    size = min(16, given[0].nbytes)
    element = f"vec{size // 4}u"
    pitch = given[0].nbytes // size
    head = f"""{"enable f16;" if terms == "f16" else ""}
enable chromium_experimental_subgroup_matrix;
var<workgroup> stage: array<{element}, {max(given.nbytes, expected.nbytes) // size}>;"""
    body = f"""
    for (var i = thread; i < {given.nbytes // size}u; i += {lanes}u) {{ stage[i] = given[i]; }}
    workgroupBarrier();
    let a = subgroupMatrixLoad<subgroup_matrix_left<{terms}, {k}, {m}>, row_major>(&stage, 0u, {pitch}u);
    let b = subgroupMatrixLoad<subgroup_matrix_right<{terms}, {n}, {k}>, col_major>(
        &stage, {m * pitch}u, {pitch}u);
    let product = subgroupMatrixMultiplyAccumulate(a, b, subgroup_matrix_result<{sums}, {n}, {m}>());
    workgroupBarrier();
    subgroupMatrixStore<row_major>(&stage, 0u, product, {expected[0].nbytes // size}u);
    workgroupBarrier();
    for (var i = thread; i < {expected.nbytes // size}u; i += {lanes}u) {{ found[i] = stage[i]; }}"""
    return SelfTest(_shader(head, lanes, body, element), given, expected.nbytes // 4, _equals(expected))
