import functools
import logging
import os

import pytest

os.environ["ETWGPU_CACHE"] = "off"
pytest_plugins = ["tests.language_models"]


@pytest.fixture(scope="session")
def export():
    """`etwgpu.export`, without torch's repeated search through all its ops, which triples the time."""
    from torch._export import utils

    import etwgpu

    with pytest.MonkeyPatch.context() as patch:
        # pytest listens to each logger that does not propagate, and then torch writes a trace of every op.
        patch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
        for name in ("_materialize_cpp_cia_ops", "_is_preservable_cia_op"):
            if hasattr(utils, name):
                patch.setattr(utils, name, functools.cache(getattr(utils, name)))
        yield etwgpu.export


@pytest.fixture
def load_on_gpu(export):
    """Exports a model and loads it. `load` has arguments for `etwgpu.load`; the rest go to the export."""
    import etwgpu

    programs = []

    def load_on_gpu(model, *example, load=None, **exporting):
        programs.append(etwgpu.load(export(model, example, **exporting).buffer, **(load or {})))
        return programs[-1]

    yield load_on_gpu
    for program in programs:
        program.close()


@pytest.fixture(scope="session")
def bundled(export):
    """Makes a .bpte with one case, through ExecuTorch's own writer."""
    from executorch.devtools.bundled_program import config, core, serialize

    def bundled(model, x, expected):
        suite = config.MethodTestSuite("forward", [config.MethodTestCase([x], [expected])])
        program = core.BundledProgram(export(model, x), [suite])
        return serialize.serialize_from_bundled_program_to_flatbuffer(program)

    return bundled


@pytest.fixture(scope="module")
def chromium():
    from tests import browser

    with browser.chromium() as running:
        yield running


@pytest.fixture
def page(chromium):
    """A tab with WebGPU, and with storage of its own."""
    with chromium.new_context(viewport={"width": 820, "height": 680}) as context:
        yield context.new_page()
