import functools
import logging
import os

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
