"""Our player beside onnxruntime-web's WebGPU build, in one headless Chromium. It needs npm."""

import gzip
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.summary import MODELS
from etwgpu.web import site
from tests import browser

ORT_MODULE = "./node_modules/onnxruntime-web/dist/ort.webgpu.bundle.min.mjs"
# Each gives `call`, from the input to a Float32Array.
OPEN = {
    "etwgpu": """
        const model = await (await import("./etwgpu.js")).load(".", { cache: false });
        const call = async (data) => (await model.run([{ data, shape }])).output.data;""",
    "onnxruntime-web": """
        const ort = await import(ortModule);
        const session = await ort.InferenceSession.create("model.onnx", { executionProviders: ["webgpu"] });
        const call = async (data) => {
            const results = await session.run({ x: new ort.Tensor(data, shape) });
            return results[session.outputNames[0]].data;
        };""",
}
MEASURE = """async ([shape, integers, calls, ortModule]) => {
    const x = new (integers ? Int32Array : Float32Array)(await (await fetch("x.bin")).arrayBuffer());
    const times = [];
    let began = performance.now(), result;
    OPEN
    while (times.length <= calls) {
        result = await call(x);
        times.push(performance.now() - began);
        began = performance.now();
    }
    const { info } = await navigator.gpu.requestAdapter();
    return [times, Array.from(result), `${info.vendor} ${info.architecture} ${info.description}`];
}"""


def install_ort(folder: Path) -> None:
    npm = [shutil.which("npm") or "npm", "install", "--silent", "--ignore-scripts", "--prefix", str(folder)]
    subprocess.run([*npm, "onnxruntime-web@1.31"], check=True)


def measure(chromium: Any, folder: Path, runner: str, x: np.ndarray, y: np.ndarray, calls: int) -> list[str]:
    """A new context has cold caches. The runtime is the scripts and WebAssembly that the page asked for."""
    asked: set[str] = set()
    with browser.served(folder) as url, chromium.new_context() as context:
        page = context.new_page()
        page.goto(f"{url}style.css")
        context.on("request", lambda request: asked.add(request.url.removeprefix(url)))
        given = [x.shape, x.dtype.kind == "i", calls, ORT_MODULE]
        (first, *later), result, adapter = page.evaluate(MEASURE.replace("OPEN", OPEN[runner]), given)
    common.verified(np.reshape(result, y.shape), y)
    code = [(folder / name).read_bytes() for name in asked if name.endswith(("js", ".wasm"))]
    size = sum(len(gzip.compress(part)) for part in code)
    return [f"{size / 1e3:,.0f}", f"{first:,.0f}", f"{statistics.median(later):,.1f}", adapter.strip()]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=["mobilenetv2", "minilm"])
    options.add_argument("--calls", type=int, default=5)
    args = options.parse_args()
    files = {m: [File(m, kind, small=args.small) for kind in ("pte", "onnx", "npz")] for m in args.models}
    prepare(file for three in files.values() for file in three)
    rows = []
    with tempfile.TemporaryDirectory() as name, browser.chromium() as chromium:
        folder = Path(name)
        install_ort(folder)
        for model, (ours, theirs, reference) in files.items():
            x, y = np.load(reference.path).values()
            site.write(ours.path, folder)
            shutil.copy(theirs.path, folder / "model.onnx")
            x.tofile(folder / "x.bin")
            rows += [[f"{MODELS[model]}, {r}", *measure(chromium, folder, r, x, y, args.calls)] for r in OPEN]
    header = ["f32", "Runtime, gzipped kB", "First result, ms", "A call, ms", "Adapter"]
    common.print_table(header, rows)
    common.save([dict(zip(header, row)) for row in rows], args.json)


if __name__ == "__main__":
    main()
