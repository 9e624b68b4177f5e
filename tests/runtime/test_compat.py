import io

import pytest
import torch
from torch.testing import assert_close

import etwgpu
from etwgpu.runtime import Runtime, Verification


def test_a_script_for_executorchs_runtime_works_unchanged(export, tmp_path):
    def model(x, *, pair):
        return {"sum": x + pair[0], "product": x * pair[1]}

    x = torch.arange(6.0).view(2, 3)
    export(model, x, {"pair": (x, x)}, constant_methods={"size": 6}).save(path := tmp_path / "m.pte")
    for source in (path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())):
        program = Runtime.get().load_program(source, verification=Verification.Minimal)
        assert program.method_names == {"forward", "size"}
        assert_close(program.load_method("forward").execute((x, x + 1, -x)), [2 * x + 1, -x * x])
    assert program.load_method("size").execute([]) == [6]
    meta = program.metadata("forward")
    assert (meta.name(), meta.num_inputs(), meta.num_outputs()) == ("forward", 3, 2)
    assert (meta.input_tensor_meta(0).sizes(), meta.output_tensor_meta(1).nbytes()) == ((2, 3), 24)
    with pytest.raises(etwgpu.InputError, match=r"takes 3 inputs \(x, pair.0, pair.1\), but got 1"):
        program.load_method("forward").execute([x])
