"""What the builder records of a kernel."""

from dataclasses import replace

import pytest

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.promotion import BOOL, F32, I32, I64
from etwgpu.plan.target import Target
from etwgpu.shaders.wgsl.function import Code, Load
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.routine import SHADER_F16, SUBGROUPS, Accessor, Fault
from etwgpu.shaders.wgsl.scalars import variable
from etwgpu.shaders.wgsl.storage import Storage
from etwgpu.shaders.wgsl.words import word
from tests.graphs import GPU, Sketch

N = sym.symbol("n", 1, 1000)
THREAD = sym.index("thread", 64)


@pytest.fixture
def code():
    return Code(Module(Target(), 64, 1))


def storage(dtype, *shape):
    return Storage.of(dtype, shape, Target())


def finished(code):
    return code.module.finish(code.text())


def test_a_routine_lists_what_its_statements_use(code):
    table, ids, result = storage(F32, N), storage(I64, 64), storage(F32, 64)
    position = expr.checked(ids.load((THREAD,)), N, "{} is beyond {}")
    code.store({result: [((THREAD,), table.load((expr.as_index(position, N),)).call("erf"))]})
    routine = finished(code)
    assert code.module.storages == (ids, table, result) and routine.writes == (False, False, True)
    assert routine.params == (N,) and routine.faults == (Fault("{} is beyond {}", N),)
    assert set(routine.library_calls) == {"index_checked", "erf_f32"}
    assert not (routine.features or routine.arrays or routine.threads_meet)


def test_names_in_statements_mean_nothing(code):
    code.line("// workgroupBarrier(); subgroup vec2<f16> &status[0] erf_f32(sizes[0].x)")
    routine = finished(code)
    assert not (routine.symbols or routine.features or routine.threads_meet)


def test_a_storage_that_is_read_and_written_has_one_slot(code):
    place = storage(F32, 64)
    code.store({place: [((THREAD,), place.load((THREAD,)) * 2.0)]})
    assert finished(code).accessors == ((Accessor(0, "load", 1), Accessor(0, "store", 1)),)


def test_the_terms_of_a_loop_index_come_last_whatever_its_name():
    for looping, fixed in (("step", "other"), ("other", "step")):
        code = Code(Module(Target(), 64, 1))
        code.index(code.loop_index(looping, 9) + sym.index(fixed, 9))
        assert code.text().endswith(f"{fixed} + {looping};")


def test_gathered_halves_are_loaded_as_words_and_still_checked(code):
    cache = storage(DType.float16, 9, 2)
    position = expr.checked(storage(I64, 64).load((THREAD,)), 9, "{} {}")
    row = expr.as_index(position, 9)
    halves = [expr.after(position, cache.load((row, n)).to(F32)) for n in range(2)]
    code.value(word(halves, DType.float16))
    # The index is no load that a later function would need.
    assert list(code.loads) == [Load(cache, 1, row * 4)]
    routine = finished(code)
    assert routine.faults and routine.library_calls == ("index_checked",)


def test_a_function_that_is_handed_its_loads_makes_none(code):
    codes = storage(DType.int8, 64, 4)
    values = [codes.load((THREAD, n)).to(F32) for n in range(4)]
    code.values(values)
    later = Code(Module(Target(), 64, 1), dict.fromkeys(code.loads, "held"))
    later.values(values)
    assert len(code.loads) == 1 and not finished(later).accessors


def test_blocks_nest_only_as_deep_as_compilers_allow(code):
    def nested(depth):
        value = variable("x", F32)
        for n in range(depth):
            value = expr.branch(variable(f"test{n}", BOOL), float(n), value)
        return value

    code.value(nested(60))
    with pytest.raises(Unsupported, match="more than 60 conditions"):
        Code(code.module).value(nested(61))


def test_a_missing_library_function_is_named(code):
    with pytest.raises(Unsupported, match="no function erf_i32"):
        code.value(expr.make("erf", I32, (variable("x", I32),)))


@pytest.mark.parametrize(
    ("target", "features"),
    [(GPU, {SHADER_F16, SUBGROUPS}), (replace(GPU, f16=False), {SUBGROUPS}), (Target(), set())],
)
def test_shaders_ask_only_for_features_that_the_target_has(target, features):
    g = Sketch()
    g.graph.precision = "f16"
    plan = g.plan(g("_softmax", g("mm", g.input(64, 64), g.input(64, 64)), 1, False), target=target)
    assert {feature for shader in plan.shaders for feature in shader.features} == features
    assert all(len(shader.features) <= 1 for shader in plan.shaders)
