"""What the player must do as the Python runtime does: undo, exact sizes, and arguments that share memory."""

import json
from importlib import resources

import pytest
import torch
from playwright.sync_api import Error
from torch.export import Dim

import etwgpu
from etwgpu.ir import real
from etwgpu.web import site
from tests.browser import InBrowser, served


class Ledger(torch.nn.Module):
    """Each method writes its state, and only then meets an index that may be wrong."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.arange(40.0).view(10, 4))
        self.register_buffer("calls", torch.zeros(2))

    def write(self, x, at):
        self.calls.add_(1)
        self.rows.index_copy_(0, at[:1], x[None] + self.calls[0])

    def forward(self, x, at):
        self.write(x, at)
        return self.rows[at[1:]]

    def masked(self, x, at):
        self.write(x, at)
        kept = x[x > 0]
        self.rows.index_add_(0, at[:1], kept.sum().expand(1, 4))
        return kept.sort().values[at[1:]]

    def branched(self, x, at):
        self.write(x, at)
        return torch.cond(self.calls[0] > 0, lambda x, at: x[at[1:]], lambda x, at: -x[:1], (x, at))

    def read(self):
        return self.rows.clone(), self.calls.clone()


def test_a_call_that_fails_leaves_the_state_as_it_was(page, export):
    model, twin, names = Ledger(), Ledger(), ("forward", "masked", "branched")
    x, good = torch.tensor([1.0, -2.0, 3.0, 4.0]), torch.tensor([2, 1])
    methods = {name: getattr(model, name) for name in (*names, "read")}
    program = InBrowser(page, export(methods, dict.fromkeys(names, (x, good))).buffer, "portable")
    for name in names:
        for bad in ([2, 77], [77, 1]):
            with pytest.raises(etwgpu.InputError, match="77 is out of range"):
                program.method(name)(x * 9, torch.tensor(bad))
            torch.testing.assert_close(program.method("read")(), twin.read(), rtol=0, atol=0)
        torch.testing.assert_close(program.method(name)(x, good), getattr(twin, name)(x, good))


def test_sizes_are_exact_and_a_squeeze_follows_them(page, export):
    def model(x, n, big):
        rows = x.shape[0]
        wide = torch.full((1,), big + rows), (big * 3 + 1) // 7, big % 1000
        return wide, torch.arange(torch.sym_int(rows * 0.29) + 2), x.squeeze(0), x + (n * n * n + 1) % 1009

    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC, Dim.DYNAMIC]
    program = InBrowser(
        page, export(model, (torch.ones(9, 2), 5, 6), dynamic_shapes=shapes).buffer, "portable"
    )
    for rows, n, big in [(100, 2**20 + 1, 2**53 + 1), (1, 3, 2**61 + 3), (9, 5, 6)]:
        call = torch.randn(rows, 2), n, big
        torch.testing.assert_close(program(*call), model(*call), rtol=0, atol=0)
    x = "{data: [0, 0], shape: [1, 2]}"
    with pytest.raises(Error, match="big: a Number as large as .* is not exact"):
        program.page.evaluate(f"model.run([{x}, 3, 2 ** 53])")
    with pytest.raises(Error, match="big: the value is 18446744073709551616"):
        program.page.evaluate(f"model.run([{x}, 3, 2n ** 64n])")


def test_float_formulas_give_pythons_results(page, tmp_path):
    operands = ["$0", "$1", "$1 2.0 div", "-2.5", "0.29", "0.0", "inf", "-inf", "nan", "1e308"]
    terms = [f"{a} {word}" for word in real.UNARY if word != "bits" for a in operands]
    terms += [f"{a} {b} {word}" for word in real.BINARY for a in operands[1:] for b in operands[2:]]
    formulas = [f"{term} round" for term in terms] + [f"{term} {term} eq" for term in terms]
    # The bits of a NaN are not defined.
    formulas += [f"{term} bits" for term in terms if real.evaluate(f"{term} {term} eq", [2**62 + 1, 7])]
    source = (resources.files("etwgpu.web") / "static" / "etwgpu.js").read_text(encoding="utf-8")
    (tmp_path / "open.js").write_text(source + "export { throughFloats };", encoding="utf-8")
    script = """async (formulas) => {
        const { throughFloats } = await import('./open.js');
        return formulas.map((formula) => String(throughFloats(formula, [2n ** 62n + 1n, 7n])));
    }"""
    with served(tmp_path) as url:
        page.goto(f"{url}open.js")
        found = dict(zip(formulas, map(int, page.evaluate(script, formulas)), strict=True))
    assert found == {formula: real.evaluate(formula, [2**62 + 1, 7]) for formula in formulas}


def test_a_written_argument_may_share_no_memory_with_another(page, export):
    def model(a, b):
        a.add_(1)
        return a * b

    tab = InBrowser(page, export(model, (torch.ones(2), torch.ones(2))).buffer, "portable").page
    tab.evaluate("""() => {
        window.all = Float32Array.of(1, 2, 3, 4);
        const tensor = (data) => ({data, shape: [2]});
        window.call = async (...arrays) => [...(await model.run(arrays.map(tensor))).output.data];
    }""")
    for arrays in ("all.subarray(0, 2), all.subarray(1, 3)", "window.list = [1, 2], list"):
        with pytest.raises(Error, match="a: the model writes to this argument, but it shares memory with b"):
            tab.evaluate(f"call({arrays})")
    assert tab.evaluate("call(all.subarray(0, 2), all.subarray(2))") == [6, 12]
    assert tab.evaluate("[...all]") == [2, 3, 3, 4]


def test_bytes_come_from_a_canvas_and_never_change_on_the_way(page, export):
    program = InBrowser(page, export(lambda x: x // 2, torch.zeros(3, dtype=torch.uint8)).buffer, "portable")
    run = "model.run([{{data: {}, shape: [3]}}]).then((r) => [...r.output.data])".format
    assert program.page.evaluate(run("new Uint8ClampedArray([255, 4, 0])")) == [127, 2, 0]
    for wrong in ("0.5", "300", "-1"):
        with pytest.raises(Error, match=f"element 1 is {wrong}, but uint8 holds whole numbers from 0 to 255"):
            program.page.evaluate(run(f"[1, {wrong}, 2]"))


def test_results_stay_on_the_gpu_and_calls_in_flight_keep_their_own(page, export):
    shapes = [{0: Dim("n", min=1, max=99)}]
    program = InBrowser(
        page, export(lambda x: x * 2 + 1, torch.ones(3), dynamic_shapes=shapes).buffer, "portable"
    )
    chained, many = program.page.evaluate("""async () => {
        const first = (await model.run([{data: [0, 1, 2], shape: [3]}], undefined, {onDevice: true})).output;
        const second = (await model.run([first], undefined, {onDevice: true})).output;
        const chained = [(await model.run([second])).output, await first.read()];
        first.dispose();
        window.disposed = first;
        const inputs = [5, 5, 90, 1].map((n, at) => ({data: Array(n).fill(at), shape: [n]}));
        const many = await Promise.all(inputs.map((input) => model.run([input])));
        return [chained.map(({data}) => [...data]), many.map(({output}) => [...output.data])];
    }""")
    assert chained == [[7, 15, 23], [1, 3, 5]] and many == [[1] * 5, [3] * 5, [5] * 90, [7]]
    with pytest.raises(Error, match="tensor is disposed"):
        program.page.evaluate("model.run([disposed])")


def test_calls_that_repeat_their_sizes_each_get_their_own_large_input(page, export):
    """The player prepares the next call of the same sizes, and submits a long one in two parts."""

    def model(x):
        for shift in range(1, 35):
            x = x.roll(shift).cummax(0).values % 7 + x
        return x

    shapes = [{0: Dim("n", min=2, max=30_000)}]
    file = export(model, torch.ones(20_000, dtype=torch.int32), dynamic_shapes=shapes).buffer
    program = InBrowser(page, file, "portable")
    torch.manual_seed(0)
    for length in (20_000, 20_000, 20_000, 20_000, 17_001, 17_001, 17_001, 30_000):
        x = torch.randint(1000, (length,), dtype=torch.int32)
        torch.testing.assert_close(program(x), model(x), rtol=0, atol=0)


def test_an_input_may_change_as_soon_as_run_has_returned(page, export):
    methods = {"double": lambda x: x * 2, "both": lambda x: (x, x + 1), "positive": lambda x: x[x > 0]}
    file = export(methods, dict.fromkeys(methods, (torch.ones(2),))).buffer
    found = InBrowser(page, file, "portable").page.evaluate("""async () => {
        const found = [], resizable = new Float32Array(new ArrayBuffer(8, {maxByteLength: 16}));
        for (const data of [new Float32Array(2), resizable]) {
            // The last two wait for the one that has to read a size back.
            const calls = ["double", "both", "positive", "double", "both"].map((name, n) =>
                model.run([{data: data.fill(n + 1), shape: [2]}], name));
            data.fill(-1);
            const results = await Promise.all(calls);
            found.push(results.flatMap(Object.values).map((tensor) => tensor.data[1]));
            await new Promise((go) => setTimeout(go));
        }
        return found;
    }""")
    assert found == [[2, 2, 3, 3, 8, 5, 6]] * 2


def test_loading_never_holds_many_weights_both_raw_and_packed(page, export, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(96, 96, 3, padding=1) for _ in range(10))).eval()
    x = torch.randn(1, 96, 4, 4)
    monkeypatch.setattr(site, "SHARD_BYTES", 100_000)
    site.write(export(model, x).buffer, tmp_path, targets=["software"])
    (plan,) = json.loads(next(tmp_path.glob("plans-*")).read_text())
    assert len(plan["setup"]) > 0
    page.add_init_script("""{
        const create = GPUDevice.prototype.createBuffer, destroy = GPUBuffer.prototype.destroy;
        let held = window.peak = 0;
        GPUDevice.prototype.createBuffer = function (options) {
            window.peak = Math.max(window.peak, held += options.size);
            return create.call(this, options);
        };
        GPUBuffer.prototype.destroy = function () { held -= this.size; destroy.call(this); };
    }""")
    with served(tmp_path) as url:
        page.goto(f"{url}style.css")
        peak, result = page.evaluate(
            """async (data) => {
                const model = await (await import('./etwgpu.js')).load('.', {plan: 'software'});
                const loaded = peak;
                return [loaded, [...(await model.run([{data, shape: [1, 96, 4, 4]}])).output.data]];
            }""",
            x.flatten().tolist(),
        )
    torch.testing.assert_close(torch.tensor(result), model(x).flatten())
    assert peak < 1.3 * sum(weight.nbytes for weight in model.parameters())
