"""The command, the page, and all that can go wrong between them."""

import gzip
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import Error, expect
from torch.export import Dim

from etwgpu import cli
from etwgpu.web import site
from tests.browser import served

MARKUP = "<img src=x onerror=alert(1)>"
LOAD = (
    "async (options) => { window.model = await (await import('./etwgpu.js')).load('model.json', options); }"
)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # Fixed and positive: a sum that cancels would magnify the difference between two drivers.
        self.table = torch.nn.Embedding.from_pretrained(torch.linspace(1, 2, 2000).view(50, 40))
        self.register_buffer("total", torch.ones(2))

    def forward(self, ids):
        self.total.add_(1)
        return {MARKUP: self.table(ids).sum(1) * self.total[0]}

    def count(self):
        return self.total * 1


@pytest.fixture(scope="module")
def written(export, tmp_path_factory):
    folder, net, shapes = tmp_path_factory.mktemp("web"), Net(), {"forward": [{0: Dim("n", min=1, max=8)}]}
    example = {"forward": torch.tensor([1, 2, 3])}
    export({"forward": net, "count": net.count}, example, dynamic_shapes=shapes).save(folder / "net.pte")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site, "SHARD_BYTES", 4096)
        assert cli.main(["web", str(folder / "net.pte"), "-o", str(folder / "site")]) == 0
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written / "site", tmp_path / "site")


@pytest.fixture
def url(folder):
    with served(folder) as url:
        yield url


def test_the_page_shows_the_signature_as_text_and_matches_python(page, url):
    page.goto(url)
    expect(page.locator("#time")).to_contain_text(" ms")
    assert "1 to 8" in page.inner_text("#signature") and MARKUP in page.inner_text("#results")
    assert float(page.inner_text("#results td:last-child")) < 1e-6 and page.locator("img").count() == 0


def test_methods_share_state_calls_take_turns_and_reset_restores(page, url):
    page.goto(f"{url}style.css")
    page.evaluate(LOAD, {})
    count = "async () => (await model.run([], 'count')).output.data[1]"
    page.evaluate("Promise.all([1, 2, 3].map((n) => model.run({ids: {data: Array(n).fill(4), shape: [n]}})))")
    assert page.evaluate(count) == 4
    page.evaluate("model.reset()")
    assert page.evaluate(count) == 1
    with pytest.raises(Error, match="disposed"):
        page.evaluate("model.dispose(), model.run([], 'count')")


def test_bad_input_is_named_and_leaves_the_model_working(page, url):
    page.goto(f"{url}style.css")
    page.evaluate(LOAD, {})
    for inputs, message in [
        ("[{data: Array(9).fill(0), shape: [9]}]", "ids: dimension 0 is 9, but this model takes 1 to 8"),
        ("[{data: [1], shape: [1, 1]}]", "ids: the shape is .* takes 1 dimensions"),
        ("[{data: [1], shape: [2]}]", "ids: the shape .* does not fit 1 elements"),
        ("[{data: new Int32Array(1), shape: [1]}]", "ids: int64 takes a BigInt64Array"),
        ("[{data: [50], shape: [1]}]", "index 50 is out of range for an embedding of 50 rows"),
        ("{x: 1}", r"takes \(ids\), but got \(x\)"),
        ("[{data: [0.5], shape: [1]}]", "ids: element 0 is 0.5, but int64 holds whole numbers"),
        ("[{data: ['1'], shape: [1]}]", "ids: element 0 is string"),
        ("new BigInt64Array(1e6)", r"takes \(ids\) in an array, or by name. Wrap a tensor"),
        ("{data: [1], shape: [1]}", "Wrap a tensor"),
        ("[], 'back'", 'no method "back"'),
    ]:
        with pytest.raises(Error, match=message):
            page.evaluate(f"model.run({inputs})")
    assert page.evaluate(
        "async () => Object.values(await model.run([{data: [1], shape: [1]}]))[0].shape"
    ) == [1]


def test_weights_report_progress_and_come_from_the_cache_the_second_time(page, url, folder):
    page.goto(f"{url}style.css")
    steps = page.evaluate("""async () => {
        const steps = [];
        await (await import('./etwgpu.js')).load('.', {onProgress: (...step) => steps.push(step)});
        return steps;
    }""")
    assert len(steps) >= 3 and steps == sorted(steps) and steps[-1][0] == steps[-1][1] > 8000
    for shard in folder.glob("weights-*"):
        shard.unlink()
    page.evaluate(LOAD, {})
    with pytest.raises(Error, match="answers 404"):
        page.evaluate(LOAD, {"cache": False})


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("weights-*", lambda data: data[:-9], "was cut off"),
        ("weights-*", lambda data: data[::-1], "checksum is wrong"),
        ("model.json", lambda data: data[:-9], "is cut off"),
    ],
)
def test_a_bad_download_shows_on_the_page(pattern, damage, message, page, url, folder):
    path = next(folder.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    page.goto(url)
    expect(page.locator("#error")).to_contain_text(message)
    assert "Upload the whole folder" in page.inner_text("#error")


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        ("delete Navigator.prototype.gpu", "Use a current Chrome"),
        ("GPU.prototype.requestAdapter = async () => null", "Turn on hardware acceleration"),
    ],
)
def test_a_browser_without_webgpu_is_told_what_to_do(script, advice, page, url):
    page.add_init_script(script)
    page.goto(url)
    expect(page.locator("#error")).to_contain_text("WebGPU is not available")
    assert advice in page.inner_text("#error")


class Caching(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Cache-Control", "max-age=3600")
        super().end_headers()


class IndexForAll(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        found = super().translate_path(path)
        return found if os.path.exists(found) else super().translate_path("/index.html")


class Stalling(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        if "weights" not in self.path:
            return super().copyfile(source, output)
        output.write(source.read(100))
        # Until the browser hangs up.
        return self.rfile.read(1)


def test_a_host_that_lets_browsers_cache_gives_new_weights_and_repaired_ones(page, export, tmp_path):
    def publish(weight):
        site.write(export(lambda x: x * weight, torch.ones(600)).buffer, tmp_path, targets=["portable"])

    def first_result():
        page.reload()
        page.evaluate(LOAD, {})
        return page.evaluate(
            "model.run([{data: Array(600).fill(1), shape: [600]}]).then((r) => r.output.data[0])"
        )

    with served(tmp_path, Caching) as url:
        publish(torch.arange(600.0) + 2)
        page.goto(f"{url}style.css")
        assert first_result() == 2
        publish(torch.arange(600.0) + 3)
        (shard,) = tmp_path.glob("weights-*")
        whole = shard.read_bytes()
        shard.write_bytes(whole[:-9])
        with pytest.raises(Error, match="was cut off"):
            first_result()
        shard.write_bytes(whole)
        assert first_result() == 3


@pytest.mark.parametrize("missing", ["model.json", "weights-*"])
def test_a_host_that_answers_with_its_index_page_is_named(missing, page, folder):
    next(folder.glob(missing)).unlink()
    with served(folder, IndexForAll) as url:
        page.goto(url)
        expect(page.locator("#error")).to_contain_text(
            "with a page, as some do for a missing file. Check the address"
        )


def test_a_download_that_stalls_ends_with_advice(page, folder):
    with served(folder, Stalling) as url:
        page.goto(f"{url}style.css")
        with pytest.raises(Error, match=r"weights.*nothing came for 2 s. Check the connection"):
            page.evaluate(LOAD, {"stallSeconds": 2})


@pytest.mark.parametrize("source", ["etwgpu/web/static", "etwgpu/web/chat", "examples/web/classify"])
def test_a_page_that_is_opened_as_a_file_names_a_command_that_serves_it(source, page, folder):
    shutil.copytree(Path(__file__).parents[2] / source, folder, dirs_exist_ok=True)
    page.goto((folder / "index.html").as_uri())
    program, *arguments = page.inner_text("#status code").split()
    assert program == "python"
    command = [sys.executable, "-u", *arguments, "0", "--bind", "127.0.0.1"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as host:
        try:
            assert page.goto(re.search(r"http://[^)]+", host.stdout.readline())[0] + "model.json").ok
        finally:
            host.terminate()


def test_the_page_names_its_input_judges_the_difference_and_tries_other_sizes_on_a_phone(page, url):
    page.set_viewport_size({"width": 340, "height": 640})
    page.goto(url)
    expect(page.locator("#results")).to_contain_text(re.compile("the same|only rounding"))
    assert "ids" in page.inner_text("#inputs") and page.input_value("#inputs input") == "3"
    broken_words = """[...document.querySelectorAll("th, td")].filter((cell) => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return /^\\w+$/.test(cell.textContent) && range.getClientRects().length > 1;
    }).length"""
    assert page.evaluate(broken_words) == 0 and page.evaluate("document.documentElement.scrollWidth") <= 340
    page.fill("#inputs input", "7")
    page.click("#sample button")
    expect(page.locator("#time")).to_contain_text("nothing to compare with")
    assert page.inner_text("#results td:nth-child(2)") == "7"


def test_the_page_says_when_a_result_is_wrong(written, page, tmp_path):
    sample = ("count", {}, {"output": np.array([1, 1.5], np.float32)})
    site.write(written / "net.pte", tmp_path, sample=sample, targets=["portable"])
    with served(tmp_path) as url:
        page.goto(url)
        expect(page.locator("#results")).to_contain_text("too large")


def test_a_plan_that_does_not_compile_gives_way_to_the_next(page, url):
    page.add_init_script("""{
        const create = GPUDevice.prototype.createShaderModule;
        let first;
        GPUDevice.prototype.createShaderModule = function ({ code }) {
            return create.call(this, { code: (first ??= this) === this ? `wrong ${code}` : code });
        };
    }""")
    warnings = []
    page.on("console", lambda message: warnings.append(message.text))
    page.goto(url)
    expect(page.locator("#results")).to_contain_text(re.compile("the same|only rounding"))
    (given_up,) = re.findall(r'the plan "(\w+)" cannot be used', " ".join(warnings))
    assert f"the {given_up} plan" not in page.inner_text("#status")


def test_a_lost_device_shows_on_the_page_and_rejects_calls(page, url):
    page.add_init_script("""{
        const request = GPUAdapter.prototype.requestDevice;
        GPUAdapter.prototype.requestDevice = async function (...args) {
            return window.device = await request.apply(this, args);
        };
    }""")
    page.goto(url)
    expect(page.locator("#time")).to_contain_text(" ms")
    page.evaluate("device.destroy()")
    expect(page.locator("#error")).to_contain_text("device was lost")
    page.evaluate(LOAD, {})
    with pytest.raises(Error, match="device was lost"):
        page.evaluate("{ const call = model.run([], 'count'); device.destroy(); call }")


def test_cpu_ops_are_refused_by_name_before_anything_is_written(export, tmp_path, capsys):
    export(lambda x: x.sin().cos(), torch.ones(2), block=["aten.sin"]).save(tmp_path / "m.pte")
    assert cli.main(["web", str(tmp_path / "m.pte"), "-o", str(tmp_path / "site")]) == 2
    assert "aten.sin.default" in capsys.readouterr().err and not (tmp_path / "site").exists()


def test_writing_again_keeps_edits_says_so_and_drops_old_weights(written, folder, capsys):
    edited = {name: (folder / name).read_text() + " " for name in ("index.html", "etwgpu.css")}
    edited["weights-0123456789abcdef.bin"] = "mine"
    for name, text in edited.items():
        (folder / name).write_text(text)
    for _ in range(2):
        assert cli.main(["web", str(written / "net.pte"), "-o", str(folder)]) == 0
        said = capsys.readouterr().err
        assert "index.html" in said and "etwgpu.css" in said and "etwgpu.js" not in said
        assert all((folder / name).read_text() == text for name, text in edited.items())
    listed = [shard["file"] for shard in json.loads((folder / "model.json").read_text())["shards"]]
    assert {file.name for file in folder.glob("weights-*")} == {*listed, "weights-0123456789abcdef.bin"}


def test_a_users_own_style_and_shell_stay_and_the_page_works_beside_them(written, page, tmp_path):
    for name in ("style.css", "shell.js"):
        (tmp_path / name).write_text("/* mine */")
    assert cli.main(["web", str(written / "net.pte"), "-o", str(tmp_path)]) == 0
    assert {(tmp_path / name).read_text() for name in ("style.css", "shell.js")} == {"/* mine */"}
    with served(tmp_path) as url:
        page.goto(url)
        expect(page.locator("#time")).to_contain_text(" ms")


def test_another_model_json_is_refused_before_anything_is_written(written, tmp_path, capsys):
    (tmp_path / "model.json").write_text('{"layers": 3}')
    assert cli.main(["web", str(written / "net.pte"), "-o", str(tmp_path)]) == 2
    assert "Move it away" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1


def test_a_page_of_the_users_own_can_import_the_shell(page, url):
    page.goto(f"{url}style.css")
    assert page.evaluate("import('./shell.js').then(Object.keys)") == [
        "$",
        "element",
        "loadModel",
        "reporting",
    ]


def test_the_player_is_small(folder):
    assert len(gzip.compress((folder / "etwgpu.js").read_bytes())) < 15_000


@pytest.mark.parametrize(("host", "status"), [("localhost:1", 200), ("elsewhere.invalid", 403)])
def test_the_server_answers_only_to_localhost(host, status, url):
    connection = http.client.HTTPConnection(url.split("/")[2])
    connection.request("GET", "/model.json", headers={"Host": host})
    assert connection.getresponse().status == status
    connection.close()
