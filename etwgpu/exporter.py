"""From a model to a .pte in one call."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from executorch import exir
from executorch.exir.passes import ToOutVarPass
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etwgpu.backend import workarounds
from etwgpu.backend.aliases import without_aliases
from etwgpu.backend.buffers import shared_names
from etwgpu.backend.hugging_face import without_cache
from etwgpu.backend.nodes import arguments, calls, op_name, origin
from etwgpu.backend.preprocess import Settings, WeightWriter
from etwgpu.backend.signature import PartitionedMethod
from etwgpu.errors import Error, ExportError
from etwgpu.ir.graph import Graph
from etwgpu.partitioner import declared_sizes
from etwgpu.partitioner.partitioner import WgpuPartitioner
from etwgpu.runtime.methods.hugging_face import arrays_of, is_batch
from etwgpu.serialization import blob
from etwgpu.serialization.files import replacing
from etwgpu.serialization.model import SIGNATURE_KEY


class NotTraceable(ExportError):
    """`torch.export` itself failed, before any of our code saw the model. Its error is the `__cause__`."""


def export(
    model: Any,
    example: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    precision: str = "f32",
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    group_size: int = 32,
    strict: bool = False,
    constant_methods: Mapping[str, Any] | None = None,
    generate_etrecord: bool = False,
    **partitioning: Any,
) -> exir.ExecutorchProgramManager:
    """Export `model` for the GPU. The result has `.buffer` and `.save(path)`.

    Args:
        model: A module, a function, a module's bound method or an `ExportedProgram`. A dict of these
            by name gives a file with several methods; `example`, `kwargs` and `dynamic_shapes` are
            then dicts by name too.
        example: The positional arguments of a typical call, as a tuple or a single tensor. A
            tokenizer's or a processor's result stands for the keyword arguments.
        kwargs: Its keyword arguments.
        dynamic_shapes: As for `torch.export.export`, and so is `strict`.
        precision: "f32" or "f16".
        quantize: None, "int8" (which needs `calibration`), "int8-weights", "int4" or "8da4w".
        calibration: Typical inputs, each like `example`.
        group_size: How many int4 weights share a scale: 32, 64, 128 or 256.
        constant_methods: Values by name, each returned by a method without arguments.
        generate_etrecord: Keep an ETRecord, for `.get_etrecord()`.
        **partitioning: `allow`, `block`, `narrow_f64` and `data_file`, as for `WgpuPartitioner`.
    """
    partitioner = _Partitioner(precision=precision, **partitioning)
    if not isinstance(model, Mapping):
        model, example, kwargs, dynamic_shapes = (
            {"forward": x} for x in (model, example, kwargs, dynamic_shapes)
        )
    tables = [given or {} for given in (example, kwargs, dynamic_shapes)]
    if not all(isinstance(table, Mapping) and set(table) <= set(model) for table in tables):
        raise ExportError(f"example, kwargs and dynamic_shapes must be dicts with keys among {list(model)}.")
    samples = None if calibration is None else list(calibration)
    options: dict[str, Any] = {"quantize": quantize, "calibration": samples, "group_size": group_size}
    programs = {
        name: trace(method, *(table.get(name) for table in tables), strict=strict, **options)
        for name, method in model.items()
    }
    try:
        with warnings.catch_warnings(), workarounds.patched(), _sizes_as_traced(programs.values()):
            # Our files do keep the initial values of buffers.
            warnings.filterwarnings("ignore", "Mutation on a buffer in the model is detected")
            # torch says this of a buffer that is written to and then returned.
            warnings.filterwarnings("ignore", r"erase_node\(copy\w*\) on an already erased node")
            return _lower(programs, partitioner, dict(constant_methods or {}), generate_etrecord)
    except Error:
        raise
    except Exception as error:
        raise ExportError(f"ExecuTorch cannot lower this model: {error}") from error


TRACING = ("dynamic_shapes", "strict", "quantize", "calibration", "group_size")


def trace(
    model: Any,
    example: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    strict: bool = False,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    group_size: int = 32,
) -> ExportedProgram:
    """The first half of `export`. The result still runs in eager, quantized or not."""
    with workarounds.patched():
        program = without_aliases(_trace(model, example, kwargs, dynamic_shapes, strict=strict))
        _warn_of_training(program)
        if quantize is None:
            return program
        from etwgpu.backend.quantization.weights import quantized

        samples = None if calibration is None else list(calibration)
        with _sizes_as_traced([program]):
            return quantized(program, quantize, samples, group_size, dynamic_shapes)


class _Caller(torch.nn.Module):
    """A module that runs a function. For a bound method, weights and buffers keep their names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        owner = getattr(function, "__self__", None)
        if isinstance(owner, torch.nn.Module):
            for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
                vars(self)[name] = vars(owner)[name]


def _module(function: Callable[..., Any]) -> torch.nn.Module:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # torch's own functions have no signature
        parameters = [inspect.Parameter("input", inspect.Parameter.VAR_POSITIONAL)]
    this = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = inspect.Signature([this, *parameters])  # type: ignore[attr-defined]
    module: torch.nn.Module = type("Function", (_Caller,), {"forward": forward})(function)
    return module


def _trace(model: Any, example: Any, kwargs: Any, dynamic_shapes: Any, *, strict: bool) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        return model
    if not callable(model):
        raise ExportError(f"model is a {type(model).__name__}; pass a module, function or ExportedProgram.")
    args = () if example is None else tuple(example) if isinstance(example, list | tuple) else (example,)
    module = model if isinstance(model, torch.nn.Module) else _module(model)
    if len(args) == 1 and is_batch(args[0]):
        args, kwargs = _from_batch(module, args[0], kwargs or {})
    # Tracing takes two arguments that are one tensor for one argument.
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if repeated else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, distinct, (args, dict(kwargs or {})))

    def traced(strict: bool) -> ExportedProgram:
        try:
            with torch.no_grad(), without_cache(model):
                return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict)
        except Exception as error:
            raise NotTraceable(f"torch.export cannot trace this model: {error}") from error

    dims = declared_sizes.declared(module, args, kwargs, dynamic_shapes)
    return declared_sizes.trace_keeping(lambda: declared_sizes.trace_through_floats(traced, strict), dims)


def _from_batch(module: torch.nn.Module, batch: Any, kwargs: Any) -> tuple[tuple[Any, ...], Any]:
    """What a tokenizer or a processor gave is the model's keyword arguments, or else its one argument."""
    tensors = {name: torch.as_tensor(value) for name, value in arrays_of(batch).items()}
    try:
        inspect.signature(module.forward).bind(**tensors, **kwargs)
    except TypeError:
        return (tensors,), kwargs
    return (), {**tensors, **kwargs}


def _sizes_as_traced(programs: Iterable[ExportedProgram]) -> AbstractContextManager[Any]:
    """Each later trace must take a dynamic size of 1 as the first did."""
    needed = any(map(declared_sizes.has_dynamic_one, programs))
    return workarounds.sizes_of_one_dynamic() if needed else nullcontext()


def _warn_of_training(program: ExportedProgram) -> None:
    """Training mode is the default, and matters only to the ops that are told of it."""
    for node in calls(program.graph_module):
        given = arguments(node)
        drops = given.get("train") and given.get("p", given.get("dropout"))
        learns = (given.get("training") or given.get("use_input_stats")) and given.get("running_mean")
        if drops or learns or given.get("dropout_p"):
            effect = "update its statistics" if learns else "drop values at random"
            warnings.warn(
                f"The model is in training mode, so {origin(node)[0] or op_name(node.target)} will {effect} "
                f"at each call. Call model.eval() before the export, unless that is meant.",
                stacklevel=4,
            )
            return


class _Partitioner(WgpuPartitioner):
    def _check_names(self) -> None:
        """`_store_signatures` names the buffers of a method without delegates."""


def _lower(
    programs: dict[str, ExportedProgram],
    partitioner: WgpuPartitioner,
    constants: dict[str, Any],
    etrecord: bool,
) -> exir.ExecutorchProgramManager:
    edge = exir.to_edge_transform_and_lower(
        programs,
        partitioner=[partitioner],
        constant_methods=constants or None,
        # The verifier holds a graph to what ExecuTorch's CPU kernels can run, which is not our limit.
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        generate_etrecord=etrecord,
    )
    for name in programs:
        call = edge.exported_program(name).module_call_graph[0].signature
        for side in ("in_spec", "out_spec"):
            try:
                pytree.treespec_dumps(getattr(call, side))
            except (NotImplementedError, TypeError):
                # ExecuTorch cannot write down torch.return_types, for one; our Signature has it.
                setattr(call, side, None)
    _store_signatures(edge, dict(zip(programs, partitioner.methods, strict=True)), partitioner.settings)
    config = exir.ExecutorchBackendConfig(
        memory_planning_pass=workarounds.MemoryPlanning(),
        sym_shape_eval_pass=workarounds.UpperBounds(),
        to_out_var_pass=ToOutVarPass(ignore_to_out_var_failure=True),
    )
    manager = edge.to_executorch(config)
    manager.__class__ = _Manager
    return manager


def _store_signatures(
    edge: exir.EdgeProgramManager, methods: dict[str, PartitionedMethod], settings: Settings
) -> None:
    """A method without delegates keeps its Signature in the named data."""
    # The delegates have already named their buffers, so their methods come first.
    order = sorted(methods, key=lambda name: not methods[name].delegated)
    shared = shared_names({name: methods[name].buffers() for name in order})
    store = edge._named_data_store
    for name, method in methods.items():
        if not method.delegated:
            signature = method.signature(shared[name], WeightWriter(store, settings.data_file))
            store.add_named_data(SIGNATURE_KEY.format(name), blob.write(blob.Blob(Graph(), signature)))


class _Manager(exir.ExecutorchProgramManager):  # type: ignore[misc]
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .pte, and any .ptd beside it. A reader sees each file whole or not at all."""
        for name, contents in self._tensor_data.items():
            with replacing(Path(path).with_name(name.removesuffix(".ptd") + ".ptd")) as file:
                contents.write_to_file(file)
        with replacing(path) as file:
            self.write_to_file(file)
