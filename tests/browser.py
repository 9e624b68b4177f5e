"""Headless Chromium, and a program that runs in it."""

import base64
import contextlib
import functools
import os
import shutil
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import Error as PageError
from playwright.sync_api import sync_playwright

import etwgpu
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import TensorType
from etwgpu.ir.sym import Sym
from etwgpu.runtime.methods import arguments
from etwgpu.runtime.program import load
from etwgpu.web import server, site

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
RUN = """async ([inputs, method]) => {
    const kinds = {
        float32: Float32Array, complex64: Float32Array, float16: Float16Array, bfloat16: Uint16Array,
        int64: BigInt64Array, int32: Int32Array, int16: Int16Array, int8: Int8Array, uint8: Uint8Array,
        bool: Uint8Array,
    };
    const received = (x) => ({...x, data: new kinds[x.dtype](Uint8Array.fromBase64(x.data).buffer)});
    const given = inputs.map((x) => x.dtype ? received(x) : BigInt(x));
    const results = await model.run(given, method);
    const sent = (x) => x?.dtype ? {...x, data: new Uint8Array(x.data.buffer).toBase64()} : x;
    return [given.map(sent), model.methods.get(method).outputs.map(({name}) => sent(results[name]))];
}"""
# From then on, a page gets only as many results from the GPU as `allow(count)` has let through.
HOLD_RESULTS = """{
    const map = GPUBuffer.prototype.mapAsync, waiting = [];
    let allowed = 0;
    window.allow = (count) => {
        for (allowed += count; allowed > 0 && waiting.length; allowed--) waiting.shift()();
    };
    GPUBuffer.prototype.mapAsync = async function (...range) {
        await new Promise((go) => { waiting.push(go); allow(0); });
        return map.apply(this, range);
    };
    null;
}"""


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    where = {"executable_path": path} if path else {"channel": "chrome"}
    with sync_playwright() as playwright:
        for_a_gpu = os.environ.get("ETWGPU_CHROMIUM_FLAGS", "").split()
        browser = playwright.chromium.launch(args=["--enable-unsafe-webgpu", *QUIET, *for_a_gpu], **where)
        if for_a_gpu:
            _wait_for_adapter(browser)
        yield browser
        browser.close()


def _wait_for_adapter(browser):
    """Without a display, Chromium's first GPU process may end, and the first request then finds none."""
    with tempfile.TemporaryDirectory() as folder, served(folder) as url, browser.new_context() as context:
        page = context.new_page()
        page.goto(url)
        for _ in range(20):
            if page.evaluate("async () => Boolean(await navigator.gpu.requestAdapter())"):
                return
            page.wait_for_timeout(300)
    raise RuntimeError("Chromium finds no adapter with ETWGPU_CHROMIUM_FLAGS.")


@contextlib.contextmanager
def served(folder, handler=None):
    """By our own server, or by another kind of host with this handler."""
    host = handler and ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder))
    with host or server.server(folder) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{serving.server_port}/"
        serving.shutdown()


class InBrowser:
    """Enough of `Program` for comparisons. It takes and gives torch tensors.

    Each has a tab of its own. Questions about plans go to the Python runtime.
    """

    def __init__(self, page, file, plan, seed=None, **_):
        page = self.page = page.context.new_page()
        self.here, self.name, self.last = load(file, lazy=True), "forward", None
        with tempfile.TemporaryDirectory() as folder, served(folder) as url:
            site.write(file, Path(folder), targets=[plan])
            page.goto(f"{url}style.css")
            script = "async (o) => { window.model = await (await import('./etwgpu.js')).load('.', o); }"
            page.evaluate(script, {"plan": plan, "seed": seed})

    @property
    def stats(self):
        browser = self

        class Stats:
            def __getattr__(self, name):
                if name != "cpu_ops":
                    browser.here.run(*browser.last)
                return getattr(browser.here.stats, name)

        return Stats()

    @property
    def executables(self):
        return self.here.method(self.name).executables

    def observe(self, *_):
        raise etwgpu.Error("The player does not show the values inside a graph.")

    def method(self, name=None):
        self.name = name or "forward"
        return self

    @property
    def signature(self):
        return self.here.method(self.name).signature

    def __call__(self, *args, **kwargs):
        return self.run(args, kwargs)

    def run(self, args, kwargs):
        self.last = args, kwargs
        leaves = zip(self.signature.inputs, arguments.flatten(self.signature, args, kwargs))
        leaves = [leaf for parameter, leaf in leaves if isinstance(parameter.type, TensorType | Sym)]
        try:
            after, results = self.page.evaluate(RUN, [list(map(_sent, leaves)), self.name])
        except PageError as error:
            raise (etwgpu.InputError(error.message) if "RangeError" in error.message else error) from None
        for leaf, value in zip(leaves, map(_received, after)):
            if isinstance(leaf, torch.Tensor) and _sent(leaf) != _sent(value):
                leaf.copy_(value)
        return arguments.nest(self.signature.results, map(_received, results))

    def reset(self):
        self.page.evaluate("model.reset()")

    def close(self):
        self.page.close()
        self.here.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _sent(x):
    if not isinstance(x, torch.Tensor):
        return str(x)
    data = base64.b64encode(arguments.from_torch(x).tobytes()).decode()
    return {"dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape), "data": data}


def _received(x):
    if not isinstance(x, dict):
        return x
    array = np.frombuffer(bytearray(base64.b64decode(x["data"])), DType[x["dtype"]].numpy)
    return arguments.to_torch(array.reshape(x["shape"]), DType[x["dtype"]])
