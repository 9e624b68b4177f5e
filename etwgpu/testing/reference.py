"""The model in eager PyTorch, called in step with a program."""

import copy
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from etwgpu.backend.hugging_face import without_cache
from etwgpu.testing.comparison import observed
from etwgpu.testing.layers import cloned
from etwgpu.testing.tolerance import Value


class Reference:
    """A copy of the model, with the calls that it has accepted. `kept` has their results, if it `keeps`."""

    def __init__(self, model: Any, *, widen: bool = True, keeps: bool = False) -> None:
        self.model = model.module() if isinstance(model, ExportedProgram) else model
        self.calls: list[Any] = []
        self.kept: list[dict[str, Value]] = []
        self._widen = widen
        self._keeps = keeps
        self._eager = _copy(self.model)
        self._wide: Any = None
        self._wide_calls = 0

    def run(self, call: Any) -> dict[str, Value]:
        """What the call leaves behind. One that raises leaves the copy's state as it was."""
        try:
            expected = _observe(self._eager, cloned(call))
        except Exception:
            self._eager = _copy(self.model)
            for earlier in self.calls:
                _observe(self._eager, cloned(earlier))
            raise
        self.calls.append(call)
        if self._keeps:
            expected = self.with_noise(expected)
            self.kept.append(expected)
        return expected

    def with_noise(self, expected: dict[str, Value]) -> dict[str, Value]:
        """The results of the last call, each with its distance from the same in float64."""
        if not self._widen or self._wide_calls == len(self.calls):
            return expected
        if self._wide is None:
            self._wide = _copy(self.model, torch.float64)
        try:
            with _InFloat64():  # type: ignore[no-untyped-call]
                for call in self.calls[self._wide_calls :]:
                    exact = _observe(self._wide, pytree.tree_map_only(torch.Tensor, _double, cloned(call)))
        except Exception:  # Not every op has a float64 kernel.
            self._widen = False
            return expected
        self._wide_calls = len(self.calls)
        return {
            name: value._replace(noise=_noise(value, exact.get(name))) for name, value in expected.items()
        }


def _copy(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Calls change a model's buffers. Its parameters are shared, since they may be most of the memory."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, torch.nn.Module):
        return model
    shared = {} if dtype else {id(parameter): parameter for parameter in owner.parameters()}
    twin = copy.deepcopy(model, shared)
    if dtype:
        getattr(twin, "__self__", twin).to(dtype)
    return twin


def _observe(model: Any, call: Any) -> dict[str, Value]:
    with torch.no_grad(), without_cache(model):
        return observed(model(*call[0], **call[1]), call)


def _double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


class _InFloat64(TorchDispatchMode):
    """Widens the tensors that a function has captured or makes, and the dtypes that it asks for."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "assert_tensor_metadata" in func.__name__:
            return None
        args, kwargs = pytree.tree_map_only(torch.Tensor, _double, (args, kwargs or {}))
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def _noise(value: Value, exact: Value | None) -> float:
    if exact is None or "float" not in value.dtype or np.shape(exact.data) != value.data.shape:
        return 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(value.data - exact.data)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))
