"""Runs a model under a recorder."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.utils import _compiling_state_context

from etwgpu.backend.recording.recorder import Recorder
from etwgpu.backend.recording.shells import Shell
from etwgpu.errors import ExportError, Unsupported


@contextlib.contextmanager
def tracing(model: Any, purpose: str) -> Iterator[None]:
    """Around all recordings. Any failure is a refusal, which says that the model cannot do `purpose`."""
    try:
        with torch.inference_mode(), _compiling_state_context():
            yield
    except Exception as error:
        reason = error if isinstance(error, Unsupported) else f"its code fails ({error!r})"
        raise ExportError(f"{model.config.model_type} cannot {purpose} here: {reason}.") from error


@contextlib.contextmanager
def watched(model: Any, recorder: Recorder) -> Iterator[None]:
    """Tells the recorder which module runs, and afterwards drops the constants that modules have cached.

    What they kept of the inputs stays, so that a later recording which reads it is refused.
    """
    paths = {module: path for path, module in model.named_modules()}
    before = [(table, dict(table)) for module in paths for table in (vars(module), module._buffers)]
    stack = [""]

    def enter(module: Any, *_: Any) -> None:
        stack.append(paths.get(module, stack[-1]))
        recorder.module = stack[-1]

    def leave(*_: Any) -> None:
        stack.pop()
        recorder.module = stack[-1]

    hooks = torch.nn.modules.module
    try:
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
            recorder,
        ):
            yield
    finally:
        for table, old in before:
            for name, value in list(table.items()):
                if isinstance(value, Shell) and not recorder.varies(value) and value is not old.get(name):
                    del table[name]
                    table.update({name: old[name]} if name in old else {})
