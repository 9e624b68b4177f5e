"""Our player beside onnxruntime-web's WebGPU build, in one headless Chromium. It needs npm."""

import contextlib
import gzip
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.summary import MODELS
from etwgpu.web import site
from tests import browser

ORT_MODULE = "./node_modules/onnxruntime-web/dist/ort.webgpu.bundle.min.mjs"
TURNS = 9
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
    "onnxruntime-web with graph capture": """
        const ort = await import(ortModule);
        const session = await ort.InferenceSession.create("model.onnx", {
            executionProviders: [{ name: "webgpu", validationMode: "disabled" }],
            enableGraphCapture: true,
            preferredOutputLocation: "gpu-buffer",
        });
        const device = await ort.env.webgpu.device, dataType = integers ? "int32" : "float32";
        const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
        const buffer = device.createBuffer({ size: x.byteLength, usage });
        const inputs = { x: ort.Tensor.fromGpuBuffer(buffer, { dataType, dims: shape }) };
        const call = async (data) => {
            device.queue.writeBuffer(buffer, 0, data);
            return (await session.run(inputs))[session.outputNames[0]].getData();
        };""",
}
# Gives the time to the first result, and leaves the function that times later ones.
START = """async ([shape, integers, ortModule]) => {
    const x = new (integers ? Int32Array : Float32Array)(await (await fetch("x.bin")).arrayBuffer());
    const began = performance.now();
    OPEN
    // Another input than the checked one, so that a stale result shows.
    await call(x.map(() => 0));
    const first = performance.now() - began;
    window.meanTime = async (calls) => {
        await call(x);
        const began = performance.now();
        for (let n = 0; n < calls; n++) window.result = await call(x);
        return (performance.now() - began) / calls;
    };
    const { info } = await navigator.gpu.requestAdapter();
    return [first, `${info.vendor} ${info.architecture} ${info.description}`.trim()];
}"""


class Tab(NamedTuple):
    page: Any
    runtime_bytes: int
    first_ms: float
    adapter: str


def install_ort(folder: Path) -> None:
    npm = [shutil.which("npm") or "npm", "install", "--silent", "--ignore-scripts", "--prefix", str(folder)]
    subprocess.run([*npm, "onnxruntime-web@1.31"], check=True)


def start(context: Any, folder: Path, url: str, runner: str, x: np.ndarray) -> Tab:
    """The runtime is the scripts and WebAssembly that the page asked for."""
    asked: set[str] = set()
    page = context.new_page()
    page.goto(f"{url}style.css")
    context.on("request", lambda request: asked.add(request.url.removeprefix(url)))
    given = [x.shape, x.dtype.kind == "i", ORT_MODULE]
    first_ms, adapter = page.evaluate(START.replace("OPEN", OPEN[runner]), given)
    code = [(folder / name).read_bytes() for name in asked if name.endswith(("js", ".wasm"))]
    return Tab(page, sum(len(gzip.compress(part)) for part in code), first_ms, adapter)


def measure(
    chromium: Any, folder: Path, x: np.ndarray, y: np.ndarray, calls: int, turns: int
) -> list[list[str]]:
    """A row for each runner. Each has a new context, and so cold caches, and they run in turns."""
    with browser.served(folder) as url, contextlib.ExitStack() as contexts:
        tabs = [start(contexts.enter_context(chromium.new_context()), folder, url, name, x) for name in OPEN]
        times = [[tab.page.evaluate(f"meanTime({calls})") for tab in tabs] for _ in range(turns)]
        for tab in tabs:
            common.verified(
                np.reshape(json.loads(tab.page.evaluate("JSON.stringify([...result])")), y.shape), y
            )
    medians = np.median(times, axis=0)
    return [
        [
            f"{tab.runtime_bytes / 1e3:,.0f}",
            f"{tab.first_ms:,.0f}",
            f"{ms:,.1f}",
            f"{ms / medians[0]:.1f}x",
            tab.adapter,
        ]
        for tab, ms in zip(tabs, medians, strict=True)
    ]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=["mobilenetv2", "minilm", "resnet50"])
    options.add_argument("--calls", type=int, default=10, help="of each turn (default: 10)")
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
            found = measure(chromium, folder, x, y, args.calls, 1 if args.small else TURNS)
            rows += [[f"{MODELS[model]}, {name}", *row] for name, row in zip(OPEN, found, strict=True)]
    header = ["f32", "Runtime, gzipped kB", "First result, ms", "A call, ms", "Over ours", "Adapter"]
    common.print_table(header, rows)
    common.save([dict(zip(header, row)) for row in rows], args.json)


if __name__ == "__main__":
    main()
