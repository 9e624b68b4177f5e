import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import etwgpu
from etwgpu.dynamo import region
from etwgpu.runtime.gpu.device import get_device

pytestmark = pytest.mark.filterwarnings("error:etwgpu")


def compiled(model, **options):
    dynamic = options.pop("dynamic", None)
    return torch.compile(model, backend="etwgpu", dynamic=dynamic, options=options)


def weight_bytes():
    gc.collect()
    return region._all_weights(get_device()).gpu_bytes


@pytest.fixture(autouse=True)
def for_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def loads(monkeypatch):
    """Has an entry for each time that weights were packed."""
    seen = []
    to_graph = region.to_graph
    monkeypatch.setattr(region, "to_graph", lambda *args: seen.append(1) or to_graph(*args))
    return seen


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96)
        self.register_buffer("gain", torch.rand(32))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) * self.gain + x


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)])
def test_new_sizes_compile_nothing_and_weights_are_on_the_gpu_once(dynamic, graphs, loads, heavy_ops):
    model = Block()
    fast = compiled(model, dynamic=dynamic)
    before = weight_bytes()
    fast(torch.randn(2, 5, 32))
    fast(torch.randn(3, 6, 32))
    shaders = get_device().compiled
    for shape in ((2, 40, 32), (5, 3, 32), (2, 5, 32)):
        x = torch.randn(shape)
        with heavy_ops() as on_cpu:
            got = fast(x)
        assert_close(got, model(x))
        assert not on_cpu
    assert (len(loads), get_device().compiled) == (graphs, shaders)
    assert weight_bytes() - before < 1.2 * sum(x.nbytes for x in model.state_dict().values())


CHANGES = {
    "in place": lambda model: model.qkv.weight[40, 7].fill_(3),
    "state dict": lambda model: model.load_state_dict(Block().state_dict()),
    "assigned state dict": lambda model: model.load_state_dict(Block().state_dict(), assign=True),
    "through data": lambda model: model.qkv.weight.data.mul_(2),
    "through numpy": lambda model: model.qkv.bias.detach().numpy().fill(1),
    "new data": lambda model: setattr(model.qkv.weight, "data", torch.randn(96, 32) / 8),
    "new parameter": lambda model: setattr(model.qkv, "bias", nn.Parameter(torch.randn(96))),
    "buffer": lambda model: model.gain.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(change, loads):
    model = Block()
    fast = compiled(model)
    x = torch.randn(2, 5, 32)
    old = fast(x)
    CHANGES[change](model)
    for _ in range(2):
        assert_close(fast(x), model(x))
    assert not torch.allclose(old, model(x), atol=1e-3)
    assert len(loads) == 2


def test_a_buffer_that_changes_at_every_call_becomes_an_input(loads):
    model = Block()
    fast = compiled(model)
    x = torch.randn(2, 5, 32)
    for _ in range(6):
        model.gain = torch.rand(32)
        assert_close(fast(x), model(x))
    assert len(loads) == 1 + region.RESTLESS_CALLS


def test_modules_of_one_class_keep_their_own_weights_until_they_are_freed(loads):
    before = weight_bytes()
    with torch.inference_mode():
        models = [Block() for _ in range(2)]
        for model in models:
            model.compile(backend="etwgpu")
        x = torch.randn(2, 5, 32)
        for model in 2 * models:
            assert_close(model(x), model.forward(x))
    assert len(loads) == 2
    both = weight_bytes() - before
    del model, models[1]
    assert 0 < weight_bytes() - before < both


@pytest.mark.parametrize(
    "options", [{"precision": "f16"}, {"quantize": "int4"}, {"quantize": "int8-weights"}]
)
def test_options_mean_what_they_do_in_an_export(options, load_on_gpu):
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 96), nn.GELU())
    ids = torch.randint(50, (2, 7))
    before = weight_bytes()
    got = compiled(model, **options)(ids)
    assert_close(got, load_on_gpu(model, ids, **options)(ids), rtol=0, atol=0)
    assert_close(got, model(ids), rtol=0, atol=0.3)
    assert weight_bytes() - before < 0.6 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "one of None, 'int8-weights', 'int4'"),
        ({"precison": "f16"}, "no option 'precison'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.sin, **options)(torch.ones(2))


def test_what_the_gpu_cannot_run_falls_back_and_says_so_once(heavy_ops):
    def model(x):
        y = torch.special.i0(x @ x.T / 8).t()
        return (y @ y).double().cumsum(0).float().relu() + F.dropout(x[:, :1], 0.5)

    fast = compiled(model)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for rows in (3, 5, 7):
            x = torch.randn(rows, 4)
            fast(x)
            torch.manual_seed(rows)
            with heavy_ops() as on_cpu:
                got = fast(x)
            torch.manual_seed(rows)
            assert_close(got, model(x))
            assert not on_cpu
    messages = [str(warning.message) for warning in said if "etwgpu" in str(warning.message)]
    assert len(messages) == len(set(messages))
    assert "etwgpu: aten.i0.default runs in eager: there is no GPU lowering of this op." in messages
    assert "etwgpu: aten.cumsum.default runs in eager: WebGPU has no float64." in messages


def test_float64_is_narrowed_on_request():
    def model(x):
        return x.cos() * 2

    x = torch.randn(5, dtype=torch.float64)
    assert_close(compiled(model, narrow_f64=True)(x), model(x), rtol=1e-6, atol=1e-6)


def test_a_call_that_needs_gradients_runs_in_eager_with_one_warning(heavy_ops):
    model = Block()
    twin = copy.deepcopy(model)
    fast = compiled(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients") as said:
        for length in (3, 4):
            x = torch.randn(2, length, 32)
            fast(x).sum().backward()
            twin(x).sum().backward()
    assert len(said) == 1
    assert_close(model.qkv.weight.grad, twin.qkv.weight.grad)
    fast(x)
    with heavy_ops() as on_cpu:
        fast(x)
    assert not on_cpu


def test_writes_to_arguments_and_buffers_arrive():
    def model(norm, x):
        return norm(x.mul_(2))

    ours, theirs = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    fast = compiled(model)
    for _ in range(3):
        x = torch.randn(6, 4)
        twin = x.clone()
        assert_close((fast(ours, x), x), (model(theirs, twin), twin))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides_and_share_its_memory(dynamic):
    def model(x):
        y = x.permute(2, 0, 1) * 2
        z = x.exp()
        return y, x[1:].transpose(0, 2), z[1:], z[:, ::2], (y + 1)[1:].as_strided((2, 3), (1, 2)).sin()

    fast = compiled(model, dynamic=dynamic)
    for shape in ((3, 4, 5), (4, 6, 7)):
        x = torch.randn(shape)
        got = fast(x)
        assert_close(got, model(x), check_stride=True)
        assert got[1].untyped_storage() is x.untyped_storage()
        assert got[2].untyped_storage() is got[3].untyped_storage()


def test_numbers_sizes_from_data_and_bfloat16_pass():
    def model(x, scale, count):
        kept = x[x > 0]
        return kept.bfloat16() * scale, x.repeat(count, 1) / x.shape[0] ** 0.5, kept.numel() + count

    fast = torch.compile(model, backend="etwgpu", fullgraph=True)
    with warnings.catch_warnings(action="ignore"):
        for count, scale in ((2, 0.5), (3, 1.25), (5, 4.0)):
            x = torch.randn(count + 4)
            assert_close(fast(x, scale, count), model(x, scale, count))


def test_a_bad_index_is_an_error_and_the_next_call_works():
    model = nn.Embedding(5, 8)
    fast = compiled(model)
    with pytest.raises(etwgpu.InputError, match="7"):
        fast(torch.tensor([1, 7]))
    assert_close(fast(torch.tensor([1, 4])), model.weight[[1, 4]])
