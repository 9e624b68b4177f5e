import os

import pytest

os.environ["ETWGPU_CACHE"] = "off"
pytest_plugins = ["tests.drivers", "tests.language_models"]


@pytest.fixture(scope="session")
def export():
    """`etwgpu.export`, made quicker."""
    import etwgpu
    from tests.speedups import quicken_exports

    quicken_exports()
    return etwgpu.export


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
