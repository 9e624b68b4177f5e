import copy

import pytest
import torch
from executorch import exir
from torch import nn
from torch.testing import assert_close

import etwgpu
from tests.routes import Model, check, export, lower, to_backend

pytestmark = pytest.mark.usefixtures("export")


def calls(*shape, arguments=1):
    return [tuple(torch.randn(shape) for _ in range(arguments)) for _ in range(3)]


def rotate(self, x):
    result = x + self.a - 2 * self.b + 3 * self.c
    kept = self.c.clone()
    self.c[:] = self.b
    self.b.copy_(self.a.view(2, 3))
    self.a.copy_(kept)
    return result


def three_buffers(function):
    return Model(function, a=torch.randn(2, 3), b=torch.randn(2, 3), c=torch.randn(2, 3))


@pytest.mark.parametrize("route", [export, lower])
def test_buffers_rotate(route):
    check(route, three_buffers(rotate), calls(2, 3))


def test_to_edge_refuses_a_copy_between_buffers_and_its_remedy_works():
    def shift(self, x, source):
        result = x + self.b
        self.b.copy_(source(self.a))
        self.a.add_(x)
        return result

    with pytest.raises(etwgpu.ExportError, match=r"copies 'a' into 'b'.*b\.copy_\(value\.clone\(\)\)"):
        to_backend(three_buffers(lambda self, x: shift(self, x, lambda a: a)), (torch.ones(2, 3),))
    check(to_backend, three_buffers(lambda self, x: shift(self, x, torch.clone)), calls(2, 3))


def test_a_copy_broadcasts_and_converts_before_it_is_read():
    def spread(self, x):
        before = self.b + self.c
        self.a.copy_(x[0])
        self.whole.copy_(x * 9)
        self.b.copy_(doubled := x * 2)
        self.c.copy_(doubled)
        return before, self.a * 2, self.whole + 1

    model = three_buffers(spread)
    model.register_buffer("whole", torch.zeros(2, 3, dtype=torch.int32))
    check(export, model, calls(2, 3))


def test_assignments_take_the_values_from_before_any_of_them():
    def assign(self, x):
        old = self.a
        self.a, self.b, self.c = self.b, self.a, x
        return old, self.a * x

    check(export, three_buffers(assign), calls(2, 3))


def test_arguments_swap():
    def swap(self, x, y):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept)
        return x + 1

    check(export, Model(swap), calls(3, arguments=2))


class Clash(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.full((3,), 2.0))

    def forward(self, gain):
        before = self.gain.exp()
        self.gain.copy_(gain.tanh())
        gain.mul_(2)
        return before


@pytest.mark.parametrize("route", [export, to_backend])
def test_an_argument_may_have_its_buffers_name(route):
    check(route, Clash(), calls(3), block=["aten.tanh"], cpu_ops=["aten.tanh.default"])


def test_a_named_buffer_keeps_its_first_value_beside_an_equal_constant():
    def track(self, x):
        result = self.ones.tanh() + self.twos.tanh() + self.a * self.b
        self.a.copy_(x.tanh())
        self.b.copy_(x.exp().tanh())
        return result

    values = {"ones": 1.0, "twos": 2.0, "a": 1.0, "b": 3.0}
    model = Model(track, **{name: torch.full((4,), value) for name, value in values.items()})
    emit = exir.ExecutorchBackendConfig(emit_mutable_buffer_names=True)
    check(lower, model, calls(4), block=["aten.tanh"], cpu_ops=["aten.tanh.default"], emit=emit)


@pytest.mark.parametrize("route", [export, to_backend])
def test_a_delegate_whose_only_result_is_a_number(route):
    def count(self, x):
        self.calls.add_(1)
        self.total.add_((x > 0).sum().item() * self.calls.item())
        return self.total.cos()

    model = Model(count, calls=torch.tensor(0), total=torch.zeros(2, dtype=torch.float64))
    check(route, model, calls(9), cpu_ops=None)


def test_a_tensor_under_two_names_is_one_buffer_and_its_halves_are_two():
    def write(self, x):
        self.first.add_(x)
        self.even.mul_(x)
        self.odd.sub_(self.second)
        return self.second * 2, self.even + self.odd

    memory, pairs = torch.randn(3), torch.randn(3, 2)
    model = Model(write, first=memory, second=memory.view(3), even=pairs[:, 0], odd=pairs[:, 1])
    check(lower, model, calls(3))


def test_overlapping_buffers_are_refused():
    def write(self, x):
        self.head.add_(x)
        return self.whole * 2

    whole = torch.zeros(4)
    with pytest.raises(etwgpu.ExportError, match="overlapping views.*writes to 'head'"):
        export(Model(write, whole=whole, head=whole[:2]), (torch.ones(2),))


def test_a_write_to_a_parameter_is_refused():
    model = Model(lambda self, x: self.weight.add_(x) * 2)
    model.weight = nn.Parameter(torch.zeros(2), requires_grad=False)
    with pytest.raises(etwgpu.ExportError, match="parameter 'weight'.*register_buffer"):
        export(model, (torch.ones(2),))


def methods():
    """Four modules over the same two tensors, which they name as they please."""

    def step(self, x):
        return self.level.add_(x) @ self.level

    def save(self, x):
        self.saved.copy_(self.current)
        return x

    def restore(self, x):
        self.current.copy_(self.saved)
        return x

    def put(self, x):
        self.level.copy_(x)
        return x

    level, saved = torch.randn(2, 2), torch.randn(2, 2)
    return {
        "step": Model(step, level=level),
        "save": Model(save, current=level, saved=saved),
        "restore": Model(restore, current=level, saved=saved),
        "put": Model(put, level=level),
    }


@pytest.mark.parametrize(("route", "options"), [(lower, {}), (export, {"allow": ["aten.mm"]})])
def test_methods_set_save_and_restore_a_state(route, options):
    models = methods()
    eager = copy.deepcopy(models)
    program = etwgpu.load(route(models, dict.fromkeys(models, (torch.ones(2, 2),)), **options).buffer)
    for name in ["step", "restore", "step", "save", "step", "put", "step", "restore", "step"]:
        x = torch.randn(2, 2)
        assert_close(program.method(name)(x), eager[name](x))


def test_to_edge_refuses_a_shared_buffer_that_no_delegate_names():
    models = {name: model for name, model in methods().items() if name in ("step", "put")}
    with pytest.raises(etwgpu.ExportError, match="share the buffer 'level'.*nothing to delegate"):
        to_backend(models, dict.fromkeys(models, (torch.ones(2, 2),)))


def test_a_weight_that_another_method_writes_is_not_frozen_in_f16():
    weight = torch.eye(4)
    models = {
        "apply": Model(lambda self, x: x @ self.weight, weight=weight),
        "learn": Model(lambda self, x: self.weight.add_(x).sum(), weight=weight),
    }
    x = torch.ones(4, 4)
    program = etwgpu.load(export(models, dict.fromkeys(models, (x,)), precision="f16").buffer)
    for times in (1, 2):
        program.method("learn")(x)
        assert_close(program.method("apply")(x), x @ (torch.eye(4) + times))


def test_an_exported_program_is_left_as_it_was():
    program = torch.export.export(three_buffers(rotate), (torch.ones(2, 3),))
    before = str(program)
    etwgpu.export(program)
    assert str(program) == before
