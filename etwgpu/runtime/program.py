"""Loads a .pte."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from etwgpu import collector
from etwgpu.errors import InputError
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu.device import Device, get_device, opening

# Most of the runtime is imported while the device opens, which takes longer.
if TYPE_CHECKING:
    from etwgpu.ir.graph import Graph
    from etwgpu.runtime.graphs.runner import GraphRunner
    from etwgpu.runtime.methods.method import Method
    from etwgpu.serialization.pte import Source


@dataclass(frozen=True)
class Stats:
    """The last call's GPU dispatches and the ops it ran on the CPU, and the program's GPU memory."""

    dispatches: int
    cpu_ops: list[str]
    gpu_bytes: int


def load(
    source: Source,
    *,
    device: Device | int | str | None = None,
    data: Source | Sequence[Source] | None = None,
    seed: int | None = None,
    lazy: bool = False,
    tune: bool = False,
    target: Target | None = None,
    **tuning: Any,
) -> Program:
    """Load a .pte, put its weights on the GPU and compile its shaders.

    Args:
        source: A path, or the file's bytes.
        device: A `Device`, or an adapter's index or part of its name. By default the best one.
        data: The .ptd file or files that hold the weights, if the .pte does not.
        seed: Makes the model's random ops repeatable, from the load and from each `reset`.
        lazy: Leave the work for each method to its first call.
        tune: Time other kernels for this model, and keep the fastest. The choice is cached by adapter.
        target: Plan for these limits and features instead of the adapter's. `Target()` has WebGPU's
            defaults.
        **tuning: For tests and measurements: single fields of `Target`, such as `f16=False`, and the
            planner's `fuse=False` and `split=False`.
    """
    return Program(source, device=device, data=data, seed=seed, lazy=lazy, tune=tune, target=target, **tuning)


class Program:
    """A loaded .pte; see `load`. Calling it calls `forward`, or the only method there is."""

    def __init__(
        self,
        source: Source,
        *,
        device: Device | int | str | None = None,
        data: Source | Sequence[Source] | None = None,
        seed: int | None = None,
        lazy: bool = False,
        tune: bool = False,
        target: Target | None = None,
        **tuning: Any,
    ) -> None:
        source, data = _lasting(source), _lasting(data)
        self._reload = functools.partial(
            load, source, device=device, data=data, seed=seed, lazy=lazy, tune=tune, target=target, **tuning
        )
        with opening(device), collector.paused():
            from etwgpu.runtime import loader

            file, steps = loader.read(source, data)
        self._file = file
        self.device = get_device(device)
        self._shared = loader.state(file, self.device, seed, tune, target or self.device.target, tuning)
        self._methods = loader.methods(file, steps, self._shared)
        self._extras: weakref.WeakSet[GraphRunner] = weakref.WeakSet()
        self._default = next(iter(steps)) if len(steps) == 1 else "forward"
        if not lazy:
            try:
                for method in self._methods.values():
                    method.prepare()
            except BaseException:
                self.close()
                raise

    def __repr__(self) -> str:
        return f"<Program {list(self._methods)} on {self.device.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(self._default).run(args, kwargs)

    def run(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        outputs: Sequence[str | int] | None = None,
        on_device: bool = False,
    ) -> Any:
        """A call that computes only some `outputs`, or leaves them `on_device`; see `Method.run`."""
        return self.method(self._default).run(args, kwargs, outputs=outputs, on_device=on_device)

    def map(
        self, batches: Iterable[Any], *, outputs: Sequence[str | int] | None = None, on_device: bool = False
    ) -> Iterator[Any]:
        """The result of each batch, with the host's work hidden behind the GPU's; see `Method.map`."""
        return self.method(self._default).map(batches, outputs=outputs, on_device=on_device)

    @property
    def method_names(self) -> list[str]:
        return list(self._methods)

    def method(self, name: str | None = None) -> Method:
        """The method of that name, by default the one that a call of the program runs."""
        name = self._default if name is None else name
        if name not in self._methods:
            raise InputError(
                f"This file has no method {name!r}. Its methods are: {', '.join(self._methods)}."
            )
        return self._methods[name]

    def extra_executable(self, graph: Graph) -> GraphRunner:
        """For tools: another graph over this program's weights and state, which closes with it.

        Its calls may overlap, so one that fails does not take back what it did to the state.
        """
        runner = self._shared.maker("never")(graph)
        self._extras.add(runner)
        return runner

    @property
    def stats(self) -> Stats:
        shared = self._shared
        memory = shared.store.gpu_bytes + sum(runner.gpu_bytes for runner in self._runners())
        return Stats(shared.dispatches, list(shared.cpu_ops), memory)

    @property
    def state_version(self) -> int:
        """Changes at each `reset` and each call of a method, so that a tool can tell if it was the last."""
        return self._shared.version

    def reset(self) -> None:
        """Give the model's mutable buffers their exported values again. If it raises, nothing has changed."""
        self.device.use()  # After a fork, the lock below might never be released.
        with self._shared.lock:
            self._shared.version += 1
            self._shared.store.reset()
            self._shared.host_state.clear()

    def close(self) -> None:
        """Give the GPU memory back, and let go of the files. Results of earlier calls stay valid."""
        for runner in self._runners():
            runner.close()
        self._shared.store.close()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the file anew, so it starts from the exported state."""
        return self._reload, ()

    def _runners(self) -> list[GraphRunner]:
        return [*self._extras, *(one for method in self._methods.values() for one in method.executables)]


def _lasting(source: Any) -> Any:
    """A source that still means the same in another directory or process."""
    if isinstance(source, list | tuple):
        return [_lasting(part) for part in source]
    if isinstance(source, str | os.PathLike):
        return os.path.abspath(source)
    return bytes(source) if isinstance(source, bytearray | memoryview) else source
