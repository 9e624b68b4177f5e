"""A whole model: a .pte with its delegates decoded, its signatures, and the data of its .ptd files."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from etwgpu.errors import Error, FormatError, Unsupported
from etwgpu.ir import sym
from etwgpu.ir.graph import Ref, TensorType
from etwgpu.ir.signature import Parameter, Signature, Tree
from etwgpu.serialization import blob, checks, deferred, pte, vulkan
from etwgpu.serialization.blob import Blob
from etwgpu.serialization.files import MappedFile

# The named data that holds the Signature of a method without delegates.
SIGNATURE_KEY = "etwgpu/signature/{}"


@dataclass
class MethodFile:
    """`blobs` has the graph of each delegate call, by the position of its instruction."""

    code: pte.MethodCode
    blobs: dict[int, Blob]
    signature: Signature


@dataclass
class Model:
    """The views in `named` map the files. `data` and `part` copy from them, and notice a change."""

    methods: dict[str, MethodFile] = field(default_factory=dict)
    named: dict[str, memoryview] = field(default_factory=dict)
    files: list[MappedFile] = field(default_factory=list)
    is_closed: bool = False

    def data(self, key: str) -> memoryview:
        return self.part(key, 0, self.named[key].nbytes) if key else memoryview(b"")

    def part(self, key: str, start: int, stop: int) -> memoryview:
        if self.is_closed:
            raise Error("This program is closed. Load it again.")
        view = self.named[key][start:stop]
        return next((file.copy(view) for file in self.files if file.holds(view)), view)

    def close(self) -> None:
        """Lets go of the files, which Windows cannot replace or delete until then."""
        self.is_closed = True
        self.named = {}
        for method in self.methods.values():
            for position, found in method.blobs.items():
                call = method.code.instructions[position]
                assert isinstance(call, pte.DelegateCall)
                for view in (call.blob, *found.data.values()):
                    # An array over it keeps the mapping for as long as that lives.
                    with contextlib.suppress(BufferError):
                        view.release()
        for file in self.files:
            file.close()


def read(
    source: pte.Source,
    data: pte.Source | Sequence[pte.Source] | None = None,
    *,
    is_checked: Callable[[str], bool] | None = None,
) -> Model:
    """Read and check a .pte, and the .ptd files that `data` names. This needs no GPU.

    `is_checked` is for the runtime; see `deferred.read`.
    """
    read_blob = functools.partial(deferred.read, is_checked=is_checked) if is_checked else blob.read
    model = Model()
    extra = [] if data is None else data if isinstance(data, list | tuple) else [data]
    for part in extra:
        with _opened(part, model) as view:
            model.named |= pte.read_data(view)
    with _opened(source, model) as view:
        file = pte.read(view)
        model.named |= file.data
        decoded: dict[int, Blob] = {}
        model.methods = {
            name: _method(code, model, decoded, read_blob) for name, code in file.methods.items()
        }
    return model


@contextlib.contextmanager
def _opened(source: Any, model: Model) -> Iterator[memoryview]:
    is_path = isinstance(source, str | os.PathLike)
    try:
        if is_path:
            model.files.append(file := MappedFile(source))
            yield file.view
            checks.require(not file.changed(), "it changed while it was read")
        else:
            yield pte.view(source)
    except FormatError as error:
        raise FormatError(f"Cannot load {source if is_path else 'this data'}: {error}.") from error


def _method(
    code: pte.MethodCode, model: Model, decoded: dict[int, Blob], read_blob: Callable[[memoryview], Blob]
) -> MethodFile:
    blobs = {}
    for position, call in enumerate(code.instructions):
        if not isinstance(call, pte.DelegateCall):
            continue
        if call.backend not in (blob.BACKEND_ID, vulkan.BACKEND_ID):
            raise Unsupported(
                f"Method {code.name!r} has a delegate of the backend {call.backend!r}, which etwgpu cannot "
                f"run. Export the model again with only WgpuPartitioner."
            )
        tensors = [code.slots[slot] for slot in call.args]
        dtypes = [tensor.type.dtype if isinstance(tensor, pte.TensorSlot) else None for tensor in tensors]
        if id(call.blob) not in decoded:
            ours = call.backend == blob.BACKEND_ID
            decoded[id(call.blob)] = found = read_blob(call.blob) if ours else vulkan.read(call.blob, dtypes)
            model.named |= found.data
            for stored in [*found.graph.constants, *(state for state in found.graph.states if state.key)]:
                _check_data(model, stored.key, stored.type)  # type: ignore[attr-defined]
        blobs[position] = decoded[id(call.blob)]
        graph = blobs[position].graph
        checks.require(
            len(call.args) == len(graph.inputs) + len(graph.outputs), "a delegate's call does not fit"
        )
    code.slots = [
        _contiguous(slot, model) if isinstance(slot, pte.TensorSlot) else slot for slot in code.slots
    ]

    signatures = [found.signature for found in blobs.values()]
    if (key := SIGNATURE_KEY.format(code.name)) in model.named:
        signatures.append(blob.read(model.named[key]).signature)
    signature = next(filter(None, signatures), None) or _stock_signature(code)
    leaves, results = (len(list(tree.paths())) for tree in (signature.arguments, signature.results))
    fits = leaves == len(signature.inputs) == len(code.inputs) and results <= len(code.outputs)
    fits &= signature.arguments.kind == "dict" and signature.positional <= len(signature.arguments.keys)
    checks.require(fits, f"the signature of method {code.name!r} does not fit it")
    for position, first_key in signature.first_values:
        slot = checks.item(code.slots, position, "buffer")
        checks.require(isinstance(slot, pte.TensorSlot), "a first value belongs to no buffer")
        if first_key:
            _check_data(model, first_key, slot.type)
        code.slots[position] = replace(slot, key=first_key, dim_order=tuple(range(len(slot.type.shape))))
    return MethodFile(code, blobs, signature)


def _check_data(model: Model, key: str, kind: TensorType) -> None:
    checks.stored(kind)
    if checks.nbytes(kind) or key:
        checks.require(
            key in model.named, f"its weight {key!r} is missing; if it is in a .ptd, pass that as data="
        )
        checks.require(len(model.named[key]) >= checks.nbytes(kind), f"its weight {key!r} is cut short")


def _contiguous(slot: pte.TensorSlot, model: Model) -> pte.TensorSlot:
    """Checks a tensor's data, and puts channels-last data in plain order."""
    if not slot.key:
        return slot
    _check_data(model, slot.key, slot.type)
    plain = tuple(range(len(slot.type.shape)))
    if slot.dim_order == plain:
        return slot
    checks.require(sorted(slot.dim_order) == list(plain), "a tensor's dim order is invalid")
    key = f"{slot.key}/{slot.dim_order}/{slot.type}"
    shape = [slot.type.shape[d] for d in slot.dim_order]
    if key not in model.named:
        stored = np.frombuffer(model.named[slot.key][: checks.nbytes(slot.type)], slot.type.dtype.numpy)
        model.named[key] = memoryview(stored.reshape(shape).transpose(np.argsort(slot.dim_order)).tobytes())
    return replace(slot, key=key, dim_order=plain)


def _stock_signature(code: pte.MethodCode) -> Signature:
    """What a .pte tells by itself: no names of positional arguments, and only upper bounds."""
    call = _tree(code.input_nesting)
    if not call or [child.kind for child in call.children] != ["tuple", "dict"]:
        call = Tree("tuple", (Tree("tuple", (Tree(),) * len(code.inputs)), Tree("dict")))
    args, kwargs = call.children
    names = (*(f"input_{i}" for i in range(len(args.children))), *kwargs.keys)
    arguments = checks.tree(Tree("dict", args.children + kwargs.children, names))
    flat = Tree() if len(code.outputs) == 1 else Tree("tuple", (Tree(),) * len(code.outputs))

    calls = [call for call in code.instructions if isinstance(call, pte.KernelCall | pte.DelegateCall)]
    read = {slot for call in calls for slot in call.args} | set(code.outputs)
    read |= {
        item.id for slot in code.slots if isinstance(slot, list) for item in slot if isinstance(item, Ref)
    }

    def declared(slot: int) -> Any:
        value = code.slots[slot]
        if isinstance(value, pte.TensorSlot) and value.dynamic:
            sizes = (sym.symbol(f"s{slot}_{d}", 0, sym.high(most)) for d, most in enumerate(value.type.shape))
            return TensorType(value.type.dtype, tuple(sizes))
        if type(value) is int and slot in read:
            return sym.symbol(f"s{slot}", -sym.INT64_MAX)
        return value.type if isinstance(value, pte.TensorSlot) else value

    inputs = tuple(map(Parameter, arguments.paths(), map(declared, code.inputs)))
    return Signature(arguments, len(args.children), inputs, _tree(code.output_nesting) or flat)


def _tree(text: str) -> Tree | None:
    """The nesting that torch's `treespec_dumps` wrote, if that is what `text` is."""

    def convert(spec: Any, depth: int) -> Tree:
        checks.require(depth < 64, "a signature is nested too deeply")
        if spec["type"] is None:
            return Tree()
        children = tuple(convert(child, depth + 1) for child in spec["children_spec"])
        module, _, name = spec["type"].rpartition(".")
        if name in ("tuple", "list", "namedtuple"):
            return Tree("list" if name == "list" else "tuple", children)
        keys = spec["context"]
        with contextlib.suppress(ValueError, TypeError):
            keys = json.loads(keys)
        kind = "dict" if module in ("builtins", "collections") else "record"
        return Tree(kind, children, checks.keys(keys, len(children)))

    try:
        return convert(json.loads(text)[1], 0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


# Another name of this class, which programs may use.
Method = MethodFile
