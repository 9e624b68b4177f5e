import functools
import logging
import os
import shutil

import pytest

os.environ["ETWGPU_CACHE"] = "off"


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


@pytest.fixture
def page():
    """A tab of the system's Chromium, with WebGPU."""
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    where = {"executable_path": path} if path else {"channel": "chrome"}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(args=["--enable-unsafe-webgpu"], **where)
        yield browser.new_page()
        browser.close()
