"""Ops that stand in for Python loops while a model is traced. A loop would fix the size that it runs over."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_library = torch.library.Library("etwgpu", "FRAGMENT")


def _recurrent_results(x: torch.Tensor, hx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, _batch_first = arguments
    states = hx if isinstance(hx, Sequence) else [hx]
    output = x.new_empty(*x.shape[:2], states[0].shape[-1] * (2 if bidirectional else 1))
    return output, *(state.new_empty(state.shape) for state in states)


def _run_recurrent(op: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(result.contiguous() for result in op(*arguments))


for _name in RECURRENT:
    _op = getattr(torch.ops.aten, _name).input
    _library.define(_name + str(_op._schema).removeprefix(_op.name()))
    _library.impl(_name, functools.partial(_run_recurrent, _op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"etwgpu::{_name}", _recurrent_results, lib=_library)


def recurrent(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """In place of the function of that name, which `nn.LSTM` and its like call."""

    def traced(*arguments: Any) -> Any:
        # A packed sequence has one more argument in front, so its weights take the place of `has_biases`.
        x, _, _, has_biases, _, dropout, train, *_ = arguments
        is_plain = isinstance(has_biases, bool) and not (dropout and train)
        if torch.compiler.is_exporting() and is_plain and x.dtype != torch.float64:
            return getattr(torch.ops.etwgpu, name)(*arguments)
        return original(*arguments)

    return traced


def _run_batched_nms(*arguments: Any) -> Any:
    from torchvision.ops.boxes import _batched_nms_vanilla

    return _batched_nms_vanilla(*arguments)


def _kept_boxes(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
    return boxes.new_empty([torch.library.get_ctx().new_dynamic_size()], dtype=torch.int64)


_library.define("batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor")
_library.impl("batched_nms", _run_batched_nms, "CompositeExplicitAutograd")
torch.library.register_fake("etwgpu::batched_nms", _kept_boxes, lib=_library)


def batched_nms_code(_: CodeType) -> CodeType:
    """Models import that function by name, so only a change of its code reaches them all."""

    def batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
        return torch.ops.etwgpu.batched_nms(boxes, scores, idxs, iou_threshold)

    return batched_nms.__code__
