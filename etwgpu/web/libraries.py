"""The JavaScript libraries of a chat page. They come from npm once, and are then cached."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from etwgpu import cache
from etwgpu.errors import Error

# By its name in the manifest: a package, its version and its module.
_LIBRARIES = {
    "tokenizers": ("@huggingface/tokenizers", "0.2.0", "dist/tokenizers.min.mjs"),
    "jinja": ("@huggingface/jinja", "0.5.13", "dist/index.js"),
}


def modules() -> dict[str, bytes]:
    return {name: _module(name) for name in _LIBRARIES}


def _module(name: str) -> bytes:
    package, version, module = _LIBRARIES[name]
    folder = cache.cache_dir()
    path = folder and folder / "libraries" / f"{name}-{version}.js"
    if path:
        with contextlib.suppress(OSError):
            return cache.load(path)
    if not (npm := shutil.which("npm")):
        raise Error(f"A chat page needs {package} from npm. Install Node.js, and run this again.")
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            npm,
            "install",
            "--ignore-scripts",
            "--no-audit",
            "--prefix",
            scratch,
            f"{package}@{version}",
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise Error(f"npm could not get {package}, which a chat page needs: {done.stderr.strip()[:300]}")
        contents = Path(scratch, "node_modules", package, module).read_bytes()
    if path:
        with contextlib.suppress(OSError):
            cache.save(path, contents)
    return contents
