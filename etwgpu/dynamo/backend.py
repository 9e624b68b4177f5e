"""From the graph that Dynamo captured to a function, by way of a functional graph of ATen ops."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from etwgpu import ops
from etwgpu.backend.nodes import copying_name, resolved
from etwgpu.dynamo.notices import say_once
from etwgpu.dynamo.options import Options
from etwgpu.dynamo.split import with_regions


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """torch finds it by the name "etwgpu". Its `mode` is about another compiler, and changes nothing."""
    chosen = Options.of(options or {})
    if _needs_gradients(module):
        say_once(
            "this call needs gradients, so it runs in eager. "
            "For inference, call the model under torch.no_grad() or torch.inference_mode()."
        )
        return module.forward

    def compiler(functional: GraphModule, _: Sequence[Any]) -> Any:
        facts = TracingContext.get().fw_metadata
        assert facts
        lasting = set(facts.static_input_indices).difference(facts.mutated_inp_runtime_indices)
        return make_boxed_func(with_regions(functional, lasting, chosen).forward)

    whole = [op for name in ops.KEEP_WHOLE if (op := resolved(name)) and op._can_decompose()]
    lowered = ops.names()
    table = {op: rule for op, rule in _decompositions().items() if copying_name(op) not in lowered}
    with _override_composite_implicit_decomp(dict.fromkeys(whole, _special_op_to_preserve_cia)):
        compiled: Callable[..., Any] = aot_autograd(fw_compiler=compiler, decompositions=table)(
            module, inputs
        )
    return compiled


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions().items())


def _needs_gradients(module: GraphModule) -> bool:
    """Whether the graph computes a tensor that autograd follows."""
    computed = (node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder")
    return any(isinstance(x, torch.Tensor) and x.grad_fn for x in pytree.tree_leaves(list(computed)))
