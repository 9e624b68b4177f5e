import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import etwgpu
from etwgpu import ops, testing
from etwgpu.ir import expr
from etwgpu.ir.tensor import build
from etwgpu.runtime.methods.method import Method
from etwgpu.testing import goldens, other_values
from etwgpu.testing.tolerance import Tolerance, Value, relative_error

pytestmark = pytest.mark.usefixtures("export")
MARKUP = "<img src=x onerror=alert(1)>"


class Net(nn.Module):
    def __init__(self, name="middle"):
        super().__init__()
        torch.manual_seed(0)
        self.parts = nn.ModuleDict({"first": nn.Linear(6, 6), name: nn.Tanh(), "last": nn.Linear(6, 3)})

    def forward(self, x):
        for part in self.parts.values():
            x = part(x) + 1
        return x


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, *, scale):
        self.total.add_(x)
        x.mul_(2)
        return {"y": (self.total * scale["by"]).tanh(), "steps": (x > 0).sum(), "half": x.bfloat16()}


@pytest.fixture
def wrong_tanh(monkeypatch):
    monkeypatch.setitem(ops.LOWERINGS, "aten.tanh.default", lambda x: x.call("sin"))


def test_a_wrong_lowering_is_named_with_its_module_and_line(wrong_tanh):
    with pytest.raises(
        AssertionError, match=r"diverges is aten.tanh.default in parts.middle \(.*test_testing.py:\d+"
    ):
        testing.assert_matches_eager(Net(), torch.randn(4, 6))


def test_a_fault_at_one_size_is_found(monkeypatch):
    def tanh(x):
        return build(x.shape, lambda i, j: expr.select(i < 256, x.at(i, j).call("tanh"), 0.0))

    monkeypatch.setitem(ops.LOWERINGS, "aten.tanh.default", tanh)
    testing.assert_matches_eager(Net(), torch.randn(4, 6), dynamic_shapes=[{0: Dim("n", max=256)}])
    with pytest.raises(AssertionError, match=r"(?s)2 of 10 cases.*257x6.*300x6.*is aten.tanh.default"):
        testing.assert_matches_eager(Net(), torch.randn(4, 6), dynamic_shapes=[{0: Dim("n", min=1, max=300)}])


@pytest.mark.parametrize("runs", [None, [torch.ones(3)]], ids=["default", "one run"])
def test_a_program_that_repeats_its_first_answer_is_caught(runs, monkeypatch):
    run, answers = Method.run, []

    def stale(self, *call):
        answers.append(run(self, *call))
        return answers[0]

    monkeypatch.setattr(Method, "run", stale)
    with pytest.raises(AssertionError, match=r"(?s)1 of 3 cases differ.*case 2"):
        testing.assert_matches_eager(lambda x: x.sum(), torch.ones(3), runs=runs)


class Picky(nn.Module):
    """Changes its state before it finds that it cannot take a call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, divisor):
        self.calls.add_(1)
        if not torch.compiler.is_exporting() and x.shape[0] == 63:
            raise ValueError("not 63")
        return x // divisor + self.calls


def test_what_is_left_out_is_reported_and_leaves_no_trace_in_the_reference():
    example, shapes = (torch.tensor([5, 3, 9, 4]), torch.tensor(1)), [{0: Dim("n", min=2, max=2**21)}, None]
    with pytest.warns(UserWarning, match="assert_matches_eager left out") as caught:
        testing.assert_matches_eager(Picky(), example, dynamic_shapes=shapes)
    (report,) = (str(warning.message) for warning in caught if "left out" in str(warning.message))
    assert "(63, scalar), a made-up size: eager raised ValueError: not 63" in report
    assert "(4, scalar), other values: eager raised RuntimeError: ZeroDivisionError" in report
    assert "(2097152, scalar): too large" in report and len(report.splitlines()) == 3


def test_other_values_differ_and_stay_valid():
    torch.manual_seed(0)
    call = {
        "ids": torch.randint(3, 9, (2, 12)),
        "distinct": torch.stack([torch.randperm(6) for _ in range(3)]),
        "probabilities": torch.rand(3, 5).softmax(1),
        "mask": torch.rand(4, 4) > 0.5,
        "ones": torch.ones(2, 6, dtype=torch.int64),
        "zeros": torch.zeros(5),
        "boundaries": torch.tensor([-1.0, 0.5, 7.0]),
        "position": torch.tensor([6]),
        "image": torch.rand(2, 4, 3, 3).half().contiguous(memory_format=torch.channels_last),
    }
    offsets = torch.tensor([0, 3, 3, 8])
    _, (new, new_offsets) = next(other_values.candidates((call, offsets)))
    for name, old in call.items():
        assert not new[name].equal(old), name
        assert (new[name].dtype, new[name].shape, new[name].stride()) == (old.dtype, old.shape, old.stride())
    assert set(new["ids"].unique().tolist()) <= set(range(3, 9)) and new["ids"].sum() != call["ids"].sum()
    assert new["distinct"].sort().values.equal(torch.arange(6).expand(3, 6))
    torch.testing.assert_close(new["probabilities"].sum(1), torch.ones(3))
    assert new["ones"][:, 0].all() and 0 <= new["position"] < 6 and (new["boundaries"].diff() > 0).all()
    assert new["image"].min() >= 0 and new["image"].max() <= 1 and new_offsets.equal(offsets)


def test_made_up_inputs_keep_ids_valid_and_derived_sizes_consistent(load_on_gpu):
    table, n = nn.Embedding(5, 2), Dim("n", min=2, max=40)

    def model(ids, x):
        return table(ids).flatten() + x

    example = torch.tensor([4, 0, 2]), torch.randn(6)
    found = testing.compare(model, load_on_gpu(model, *example, dynamic_shapes=[{0: n}, {0: 2 * n}]), example)
    assert found.ok and [check.case[7:] for check in found.checks] == [
        "(3, 6)",
        "(3, 6)",
        "(2, 4)",
        "(4, 8)",
        "(40, 80)",
        "(3, 6)",
    ]


def test_a_fault_that_needs_earlier_calls_is_traced_with_their_state(wrong_tanh):
    model, runs = Counter(), [(torch.full([3], 0.004),) for _ in range(3)] + [(torch.ones(3),)]
    with pytest.raises(AssertionError, match=r"(?s)2 of 5 cases.*case 4.*result y.*is aten.tanh.default"):
        testing.assert_matches_eager(model, runs[0], {"scale": {"by": torch.ones(3)}}, runs=runs)
    assert not model.total.any()


def test_the_tolerance_grows_with_eagers_own_rounding():
    def model(x):
        return (x + 1000).sum(1) - 1000 * x.shape[1]

    x = torch.randn(8, 4000, generator=torch.Generator().manual_seed(0))
    testing.assert_matches_eager(model, x)
    with pytest.raises(AssertionError, match="elements differ"):
        testing.assert_matches_eager(model, x, widen=False)


def test_an_op_on_the_cpu_fails_unless_allowed():
    with pytest.raises(AssertionError, match="ran on the CPU: aten.tanh"):
        testing.assert_matches_eager(Net(), torch.randn(4, 6), block=["aten.tanh"])
    testing.assert_matches_eager(Net(), torch.randn(4, 6), block=["aten.tanh"], allow_cpu=True)


@pytest.mark.parametrize(
    ("actual", "expected", "fault"),
    [
        ([1.0, np.nan, np.inf], [1.00001, np.nan, np.inf], ""),
        ([1.0, np.nan], [1.0, 2.0], r"at [1] it is nan, but should be 2.0"),
        ([np.inf], [-np.inf], "1 of 1 elements differ"),
        ([2**53 + 1], [2**53], "1 of 1 elements differ"),
        ([1.0], [[1.0]], "the shape is [1], but should be [1, 1]"),
        ([1], [1.0], "the dtype is int64, but should be float64"),
    ],
)
def test_what_counts_as_a_fault(actual, expected, fault):
    found = Tolerance().fault(*(Value(np.array(x), np.array(x).dtype.name) for x in (actual, expected)))
    assert fault in found and bool(found) == bool(fault)
    assert relative_error([3, 4.5], [3, 4]) == pytest.approx(0.1)


def test_goldens_replay_state_keywords_and_changed_arguments(export, tmp_path, monkeypatch):
    runs, kwargs, path = (
        [(torch.randn(3),) for _ in range(3)],
        {"scale": {"by": torch.ones(3)}},
        tmp_path / "g",
    )
    testing.save_goldens(path, Counter(), runs, kwargs)
    file = export(Counter(), runs[0], kwargs).buffer
    testing.assert_matches_goldens(path, file)
    monkeypatch.setitem(ops.LOWERINGS, "aten.tanh.default", lambda x: x)
    with pytest.raises(AssertionError, match="3 of 3 cases differ"):
        testing.assert_matches_goldens(path, file)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(etwgpu.FormatError, match="Cannot read .*damaged"):
        testing.assert_matches_goldens(path, file)


def test_goldens_hold_calls_by_keyword_and_a_mapping_as_one_argument(export, tmp_path):
    def by_name(x=None, *, shift):
        return x * 2 + shift

    def of_a_mapping(batch):
        return batch["x"] * 2 + batch["shift"]

    runs = [{"x": torch.randn(3), "shift": torch.randn(3)}, {"shift": torch.randn(3), "x": torch.randn(3)}]
    models = {"by_name": by_name, "of_a_mapping": of_a_mapping}
    file = export(models, {"of_a_mapping": (runs[0],)}, {"by_name": runs[0]}).buffer
    for name, model in models.items():
        testing.save_goldens(tmp_path / name, model, runs, method=name)
        found = goldens.replay(tmp_path / name, file, Tolerance())
        assert found.ok and len(found.checks) == 2


@pytest.mark.parametrize("error", [0, 1])
def test_a_bundled_program_verifies(error, bundled, tmp_path):
    model, x = Net(), torch.randn(4, 6)
    (path := tmp_path / "m.bpte").write_bytes(bundled(model, x, model(x).detach() + error))
    found = goldens.replay(path, None, Tolerance())
    assert len(found.checks) == 1 and found.ok == (not error)


def test_the_report_plots_each_layer_and_shows_markup_as_text(wrong_tanh, load_on_gpu, page, tmp_path):
    model, x = Net(MARKUP), torch.randn(4, 6)
    testing.compare(model, load_on_gpu(model, x), x).save_report(tmp_path / "r.html", f"</title>{MARKUP}")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "r.html").as_uri())
    assert f"aten.tanh.default in parts.{MARKUP}" in page.inner_text("#verdict")
    assert page.title() == f"</title>{MARKUP}" and page.locator("img").count() == 0 and len(requests) == 1
    assert page.locator("svg circle").count() == 6 and page.locator("svg circle.bad").count() == 4
