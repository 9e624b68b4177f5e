"""Numbers, strides, branches and checked ops, which torch or ExecuTorch would get wrong or refuse."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import etwgpu
from tests.routes import Model, check, export, lower, to_backend

pytestmark = pytest.mark.usefixtures("export")
EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize(("route", "options"), [(to_backend, {}), (export, {"block": ["aten.mul"]})])
def test_dynamic_integers_keep_64_bits(route, options):
    def arithmetic(self, x, number, tensor):
        return x * number, number - x, x < number, x + tensor.item(), x.int() + x.shape[0]

    x = torch.tensor([3, -1, 2**20])
    calls = [(x, n, torch.tensor(-n)) for n in (7, 2**32 + 1, 3 * 10**12)]
    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC, None]
    check(route, Model(arithmetic), calls, shapes, cpu_ops=None if options else (), **options)


@pytest.mark.parametrize(("route", "dtype"), [(export, torch.bfloat16), (to_backend, torch.float16)])
def test_a_factor_without_dimensions_is_rounded_only_where_eager_rounds_it(route, dtype):
    def scale(self, x, factor):
        return x * factor, factor * x, x + factor, x * factor.to(x.dtype), x * 1.2345

    calls = [((torch.rand(64) / 4).to(dtype), torch.tensor(f)) for f in (1.2345, 99999.0, -0.33337)]
    check(route, Model(scale), calls, tolerance=EXACT)


def windows(self, x):
    turned = (x * 2).t()
    inner = x.t()[1:]
    return (
        turned.as_strided((3,), (turned.stride(1),), 1),
        inner.as_strided((2, 2), (1, inner.stride(1))),
        turned.contiguous().as_strided((4,), (2,)),
        x[1].as_strided((3,), (1,)) * inner.storage_offset(),
    )


def test_as_strided_counts_in_eagers_memory():
    shapes = [{0: Dim.DYNAMIC(min=4), 1: Dim.DYNAMIC(min=4)}]
    check(export, Model(windows), [(torch.randn(4, 5),), (torch.randn(7, 6),)], shapes, tolerance=EXACT)


def test_to_edge_refuses_as_strided_only_where_memory_is_not_plain():
    x = torch.randn(4, 5)
    with pytest.raises(etwgpu.ExportError, match="as_strided.* not contiguous"):
        to_backend(Model(lambda self, x: (x.t() * 2).as_strided((3,), (2,))), (x,))
    check(to_backend, Model(lambda self, x: x.t().contiguous().as_strided((3,), (2,))), [(x,), (-x,)])


def test_bodies_make_their_own_constants():
    def flow(self, x):
        def row(r):
            return torch.cond(
                r.sum() > 0, lambda r: r * torch.tensor([1.0, 2.0]), lambda r: r + torch.tensor(5.0), (r,)
            )

        def step(carry, r):
            return carry + r * torch.tensor([3.0, 4.0]), carry.clone()

        return map_rows(row, x), scan(step, torch.zeros(2), x)

    check(export, Model(flow), [(torch.tensor([[1.0, 2.0], [-3.0, 1.0], [0.5, 0.0]]) * s,) for s in (1, -2)])


@pytest.mark.parametrize("route", [export, lower])
def test_checked_linear_algebra_runs_on_the_cpu_and_raises_for_a_singular_matrix(route):
    def algebra(self, a):
        return torch.linalg.solve(a, a + 1), torch.linalg.cholesky(a @ a.T), torch.linalg.matrix_power(a, -2)

    calls = [(torch.randn(3, 3) + 4 * torch.eye(3),) for _ in range(2)]
    names = [f"aten.linalg_{name}.default" for name in ("solve", "cholesky", "inv")]
    check(route, Model(algebra), calls, cpu_ops=names)
    program = etwgpu.load(route(Model(lambda self, a: a.inverse()), calls[0]).buffer)
    with pytest.raises(etwgpu.InputError, match="singular"):
        program(torch.zeros(3, 3))


def test_to_edge_refuses_checked_linear_algebra():
    with pytest.raises(etwgpu.ExportError, match="side effect.*to_edge_transform_and_lower"):
        to_backend(Model(lambda self, a: torch.linalg.inv(a)), (torch.eye(2),), verify=False)


def test_a_copy_of_a_tensor_in_a_layout_that_has_no_name():
    def convert(self, x):
        return (x > 0).nonzero().float(), x.clone() + 1

    check(export, Model(convert), [(torch.randn(4, 3).t(),) for _ in range(3)])


def test_a_state_takes_an_inverse():
    def invert(self, x):
        self.matrix.copy_(torch.linalg.inv(self.matrix + x))
        return self.matrix @ x

    calls = [(torch.randn(3, 3) + 9 * torch.eye(3),) for _ in range(3)]
    check(lower, Model(invert, matrix=torch.eye(3)), calls, cpu_ops=["aten.linalg_inv.default"])
