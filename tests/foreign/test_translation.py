"""The op tests send their own shaders through the same compilers."""

from dataclasses import replace

import pytest
import torch

from benchmarks import exports, files, random_models
from etwgpu.ir.dtype import DType
from etwgpu.plan.plan import Options
from etwgpu.runtime import loader
from etwgpu.runtime.gpu import self_test, speed, tally
from etwgpu.runtime.methods.steps import GpuStep
from tests.foreign import compilers
from tests.foreign.compilers import APPLE, Refused, compile_for_d3d12, compile_for_metal, require_tools
from tests.foreign.shaders import ForeignShaders
from tests.graphs import Sketch

pytestmark = pytest.mark.usefixtures("tools")
# The other two rows differ from these only in their sizes.
DISTINCT = ("mobilenetv2", "resnet50", "vit", "minilm", "whisper")


@pytest.fixture
def tools():
    require_tools()


def check_file(path):
    file, methods = loader.read(path, None)
    shaders = ForeignShaders()
    for method in methods.values():
        for step in method.steps:
            if isinstance(step, GpuStep):
                shaders.add(path.name, step.graph, file.data, Options())
    assert all(len(names) > 5 for names in shaders.names.values())
    shaders.compile()


@pytest.mark.parametrize(
    ("model", "small"),
    [(model, True) for model in DISTINCT]
    + [pytest.param(model, False, marks=pytest.mark.slow) for model in (*DISTINCT, "resnet50-b32", "bert")],
)
def test_the_tables_models(model, small, export, tmp_path):
    for precision in ["f16"] if small else ["f16", "f32", "int8"] if model == "resnet50" else ["f16", "f32"]:
        with torch.no_grad():
            exports.write(files.File(model, "pte", precision, small), tmp_path / "model.pte")
        check_file(tmp_path / "model.pte")


@pytest.mark.parametrize(
    ("model", "small"), [("experts", True), pytest.param("1b", False, marks=pytest.mark.slow)]
)
def test_the_language_models(model, small, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CACHE", tmp_path)
    source = files.File(model, "gguf", "q4_0", small, "random_models")
    for file in (source, replace(source, kind="pte", precision="f16")):
        file.path.parent.mkdir(parents=True)
        random_models.write(file, file.path)
    check_file(file.path)


def test_the_runtimes_own_shaders():
    everywhere = [speed.COPY, speed.MULTIPLY, self_test.packed_dots().shader]
    on_metal = [self_test.half_floats().shader, self_test.subgroups("", 256, 160).shader]
    sources = [tally.SOURCE, *(shader.source for shader in everywhere)]
    compile_for_d3d12({str(n): source for n, source in enumerate(sources)})
    compile_for_metal({str(n): source for n, source in enumerate(sources + [s.source for s in on_metal])})


def test_an_int8_product_that_calls_the_builtin_directly_is_refused():
    g = Sketch()
    dequantize = "quantized_decomposed.dequantize_per_tensor.default"
    operands = [
        g(dequantize, g.input(256, 256, dtype=DType.int8), 0.5, 0, -128, 127, DType.int8) for _ in "ab"
    ]
    (source,) = (
        s.source for s in g.plan(g("linear", *operands), target=APPLE).shaders if "dot4I8" in s.source
    )
    compile_for_metal({"wrapped": source})
    with pytest.raises(Refused, match="direct.* redefinition of 'reinterpreted_packed_char4"):
        compile_for_metal({"direct": source.replace("dot_bytes(row", "dot4I8Packed(row")})


def test_a_complaint_of_the_compiler_for_d3d12_names_the_shader(monkeypatch):
    translate = compilers.translate
    monkeypatch.setattr(compilers, "translate", lambda *args: translate(*args).replace("Store", "Keep"))
    with pytest.raises(Refused, match="the tally"):
        compile_for_d3d12({"the tally": tally.SOURCE})
