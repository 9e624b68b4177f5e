"""Builds the package as a user would get it, and uses it away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import etwgpu

ROOT = Path(__file__).parents[1]
EXPORT_AND_RUN = """
import torch, etwgpu
model, x = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh()), torch.randn(2, 5)
etwgpu.export(model, (x,)).save("model.pte")
with etwgpu.load("model.pte") as program:
    torch.testing.assert_close(program(x), model(x))
    assert program.stats.dispatches and not program.stats.cpu_ops
print(etwgpu.__file__)
"""


def run(*command, cwd, status=0, **env):
    env = {**os.environ, "PYTHONPATH": "", **env}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "etwgpu", folder / "etwgpu", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """`build` makes the sdist, and then the wheel from the sdist."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, cwd=source)
    return next(dist.glob("etwgpu-*-py3-none-any.whl"))


def test_the_wheel_holds_every_file_of_the_package(source, wheel):
    files = {path.relative_to(source).as_posix() for path in (source / "etwgpu").rglob("*") if path.is_file()}
    assert {"etwgpu/py.typed", "etwgpu/serialization/schema.fbs"} < files
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == files


def test_the_base_install_runs_a_file_without_torch(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    scripts = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    python, command = shutil.which("python", path=scripts), scripts / "etwgpu"
    pins = ("-c", ROOT / "constraints.txt")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *pins, wheel, cwd=tmp_path
    )
    assert "No module named 'torch'" in run(python, "-c", "import torch", cwd=tmp_path, status=1)

    model, x = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh()), torch.randn(2, 5)
    etwgpu.export(model, (x,)).save(tmp_path / "model.pte")
    etwgpu.testing.save_goldens(tmp_path / "model.golden", model, [(x,)])
    np.save(tmp_path / "x.npy", x)
    run(command, "run", "model.pte", "x.npy", "--output", "y.npy", cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x).detach(), atol=1e-6)
    run(command, "compare", "model.golden", "model.pte", cwd=tmp_path)
    assert "pip install torch" in run(python, "-c", "import etwgpu; etwgpu.export", cwd=tmp_path, status=1)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_exports_and_runs_a_model(origin, source, wheel, tmp_path):
    if origin == "git":
        author = (
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        )
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run("git", *author, *step, cwd=source)
    target = f"git+{source.as_uri()}" if origin == "git" else wheel
    # Torch and executorch are too large to install again, so they come from this environment.
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", target, cwd=tmp_path)
    found = run(sys.executable, "-c", EXPORT_AND_RUN, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert Path(found.strip()).is_relative_to(tmp_path / "site")
