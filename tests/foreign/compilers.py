"""Translates WGSL for Metal and D3D12 with naga, and compiles that with clang and glslang."""

import atexit
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

from etwgpu.plan.target import Target
from tests.drivers import did_not_run

HERE = Path(__file__).parent
NAGA = Path(sys.prefix, "naga/node_modules/naga-wasm/dist/node.js")
# What wgpu offers on Apple silicon, and on D3D12, where it has neither float16 nor subgroups.
APPLE = Target(1 << 30, 16, 32 << 10, f16=True, packed_dot=True, subgroup=32, max_threads=1024).measured(
    10, 35
)
WINDOWS = Target(1 << 30, 16, 32 << 10, packed_dot=True, max_threads=1024).measured(6, 32)
_OPTIONS = {"msl": {"langVersion": [3, 0]}, "hlsl": {"shaderModel": "5_1"}}
_translating = threading.Lock()


class Refused(AssertionError):
    pass


@cache
def has_tools():
    return NAGA.exists() and all(map(shutil.which, ("node", "clang++", "glslangValidator")))


def require_tools():
    if not has_tools():
        did_not_run(
            "Shaders for Metal and D3D12 need naga, clang and glslang, which scripts/test gets on Linux."
        )


@cache
def _naga():
    command = ["node", HERE / "translate.cjs", NAGA]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def translate(source, language):
    with _translating:
        request = {"source": source, "to": language, "options": _OPTIONS[language]}
        print(json.dumps(request), file=_naga().stdin, flush=True)
        answer = json.loads(_naga().stdout.readline())
    if "error" in answer:
        raise Refused(f"naga: {answer['error']}")
    return answer["text"]


def as_cpp(source):
    """Without address spaces, naga's two overloads for atomics would be one."""
    return translate(source, "msl").replace("threadgroup A *atomic_ptr", "volatile A *atomic_ptr")


@cache
def clang():
    flags = ["-std=c++17", "-w", f"-I{HERE / 'include'}", "-flax-vector-conversions=none"]
    # Metal has no double.
    options = ["-cl-single-precision-constant"]
    macros = subprocess.run(["clang++", "-dM", "-E", "-"], input="", capture_output=True, text=True).stdout
    if "__FLT16_MAX__" not in macros:
        options += ["-fnative-half-type", "-fallow-half-arguments-and-returns"]
    return ["clang++", *flags, *(word for option in options for word in ("-Xclang", option)), "-x", "c++"]


def run(command, text=None, **options):
    done = subprocess.run(command, input=text, capture_output=True, text=True, **options)
    if done.returncode:
        complaints = [line for line in (done.stderr + done.stdout).splitlines() if "error" in line.lower()]
        raise Refused("\n".join(line[:300] for line in complaints[:20]))


def compile_for_metal(shaders):
    """`shaders` has sources by name, which a complaint starts with."""
    parts = [
        f"namespace shader{n} {{\n#line 1 {json.dumps(name)}\n{as_cpp(source)}\n}}"
        for n, (name, source) in enumerate(shaders.items())
    ]
    run([*clang(), "-fsyntax-only", "-"], "\n".join(["#include <metal_stdlib>", *parts]))


def compile_for_d3d12(shaders):
    with tempfile.TemporaryDirectory() as folder:
        for n, (name, source) in enumerate(shaders.items()):
            # glslang cannot cast zero to an array, which is valid HLSL.
            text = re.sub(r" = \([\w\[\]]+\[\d+\]\)0;", ";", translate(source, "hlsl"))
            file = Path(folder, f"{n} {re.sub(r'[^A-Za-z0-9_]+', ' ', name)[:200]}.hlsl")
            file.write_text(text)
            run(["glslangValidator", "-D", "-V", "-Od", "-S", "comp", "-e", "main", file.name], cwd=folder)
