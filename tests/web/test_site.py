"""The command, the page, and all that can go wrong between them."""

import gzip
import http.client
import json
import shutil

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


def test_a_browser_without_webgpu_is_told_so(page, url):
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(url)
    expect(page.locator("#error")).to_contain_text("WebGPU is not available")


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


def test_writing_again_keeps_the_users_page_and_drops_old_weights(written, folder):
    (folder / "index.html").write_text("mine")
    site.write(written / "net.pte", folder)
    listed = [shard["file"] for shard in json.loads((folder / "model.json").read_text())["shards"]]
    assert (folder / "index.html").read_text() == "mine" and [
        f.name for f in folder.glob("weights-*")
    ] == listed


def test_the_player_is_small(folder):
    assert len(gzip.compress((folder / "etwgpu.js").read_bytes())) < 20_000


@pytest.mark.parametrize(("host", "status"), [("localhost:1", 200), ("elsewhere.invalid", 403)])
def test_the_server_answers_only_to_localhost(host, status, url):
    connection = http.client.HTTPConnection(url.split("/")[2])
    connection.request("GET", "/model.json", headers={"Host": host})
    assert connection.getresponse().status == status
    connection.close()
