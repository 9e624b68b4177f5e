import json
import subprocess
import sys

import numpy as np

from etwgpu import cli
from etwgpu.cli import op_checks

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["executorch"] = None
from etwgpu import cli
sys.exit(cli.main(["doctor", "--report"]))
"""


def test_the_report_checks_each_kind_of_kernel_without_torch(tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "etwgpu-report.json" in done.stdout, done.stdout + done.stderr
    (file,) = tmp_path.iterdir()
    report = json.loads(file.read_text())
    assert report["running"] is None and report["device"] and report["adapters"]
    assert all(report["results"][name]["ok"] for name in op_checks.CHECKS)
    timed = [result for result in report["results"].values() if "call_seconds" in result]
    assert len(timed) == 3 and all(result["kernels"] for result in timed)


def test_the_report_names_a_wrong_result_an_error_and_the_check_that_never_ended(
    monkeypatch, tmp_path, capsys
):
    def interrupt(x):
        raise KeyboardInterrupt

    right = op_checks.CHECKS["exp"]
    checks = {
        "wrong": right._replace(expected=np.expm1),
        "refused": right._replace(build=lambda op, x: op("no_such_op.default", x)),
    }
    monkeypatch.setattr(op_checks, "CHECKS", checks)
    command = ["doctor", "--report", str(path := tmp_path / "report.json")]
    assert cli.main(command) == 1
    assert "FAILED: wrong; refused." in capsys.readouterr().out
    checks["stuck"] = right._replace(expected=interrupt)
    assert cli.main(command) == 130
    report = json.loads(path.read_text())
    assert report["running"] == "stuck" and "no_such_op" in report["results"]["refused"]["failure"]


def test_without_a_device_the_report_still_describes_the_machine(tmp_path):
    assert cli.main(["doctor", "--device", "no-such-gpu", "--report", str(tmp_path / "r.json")]) == 3
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["adapters"] and "no-such-gpu" in report["advice"][0]
