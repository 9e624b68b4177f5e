"""Which driver runs, and what the user is told. A process chooses once, so each case has its own."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from etwgpu import cli
from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import dawn_h
from etwgpu.runtime.gpu.device import get_device
from tests.runtime.gpu.processes import in_a_process

ROOT = Path(__file__).parents[3]
UNSET = dict.fromkeys(["ETWGPU_DRIVER", "ETWGPU_PUBLIC_API", "ETWGPU_PORTABLE"], "")
RUNS_ON_WGPU = """
from etwgpu import cli
assert cli.main(["doctor"]) == 0
assert get_device().adapter.driver == "wgpu" and not get_device().target.matrices
"""
# A feature of D3D11, which no adapter of the other graphics APIs has.
ABSENT_FEATURE = 0x00050008


@pytest.fixture
def with_matrices(matrix_device):
    """The environment that picks such an adapter, and leaves the driver open."""
    return UNSET | {"ETWGPU_DEVICE": matrix_device.name}


@pytest.mark.parametrize(
    ("setting", "driver"),
    [
        ({}, "dawn"),
        ({"ETWGPU_DRIVER": "wgpu"}, "wgpu"),
        ({"ETWGPU_PORTABLE": "1"}, "wgpu"),
        ({"ETWGPU_PORTABLE": "1", "ETWGPU_DRIVER": "dawn"}, "dawn"),
    ],
    ids=str,
)
def test_matrix_units_choose_dawn_unless_the_environment_says_otherwise(
    setting, driver, with_matrices, monkeypatch, capsys
):
    for name, value in (with_matrices | setting).items():
        monkeypatch.setenv(name, value)
    assert get_device().adapter.driver == driver
    assert bool(get_device().target.matrices) == (not setting)
    assert cli.main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert any(entry["matrices"] for entry in report["adapters"]) == (driver == "dawn")
    reasons = [line for line in report["advice"] if "only Dawn" in line]
    assert [name in line for line in reasons for name in setting] == ([True] if driver == "wgpu" else [])


def test_an_unknown_driver_is_named(monkeypatch):
    monkeypatch.setenv("ETWGPU_DRIVER", "cuda")
    with pytest.raises(DeviceError, match="ETWGPU_DRIVER is 'cuda'. Choose 'wgpu' or 'dawn'"):
        get_device()


def test_an_adapter_without_matrix_units_stays_on_wgpu(dawn_device):
    script = f"dawn_h.FEATURE_MATRICES = {ABSENT_FEATURE}" + RUNS_ON_WGPU
    assert "Dawn" not in in_a_process(script, **UNSET).stdout


def test_a_device_that_dawn_cannot_open_runs_on_wgpu(with_matrices):
    script = f"dawn_h.FEATURE_THREAD_SAFETY = {ABSENT_FEATURE}" + RUNS_ON_WGPU
    said = in_a_process(script, **with_matrices).stderr
    assert len(re.findall("runs on wgpu, without matrix units.* could not be opened", said)) == 1


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (None, "is not installed"),
        ("0.1.0", "is 0.1.0, and etwgpu binds"),
        (dawn_h.VERSION, "cannot be loaded"),
    ],
    ids=["missing", "another release", "damaged"],
)
def test_without_dawn_all_runs_on_wgpu_and_doctor_says_how_to_get_it(version, reason, tmp_path):
    if version is None:
        script = "sys.modules['wgpudawn'] = None"
    else:
        (library := tmp_path / "wgpudawn" / "_lib").mkdir(parents=True)
        for suffix in (".abi3.so", ".pyd"):
            (library / f"_wgpu_dawn{suffix}").write_bytes(b"cut short")
        (library.parent / "__init__.py").touch()
        (library.parent / "_static_version.py").write_text(f"version = '{version}'")
        script = f"sys.path.insert(0, {str(tmp_path)!r})"
    script += RUNS_ON_WGPU
    script += f"""
os.environ["ETWGPU_DRIVER"] = "dawn"
with pytest.raises(DeviceError, match="Dawn was asked for.* wgpudawn {reason}"):
    get_device()
"""
    said = in_a_process(script, **UNSET).stdout
    assert re.search(rf'times as fast.* wgpudawn {reason}.* pip install "\.\[dawn\]"', said)


def test_the_demo_and_the_benchmarks_install_the_release_of_dawn_that_is_bound():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["dawn"] == [f"wgpudawn=={dawn_h.VERSION}"]
    assert "etwgpu[dawn,export]" in set(extras["demo"]) & set(extras["bench"])
