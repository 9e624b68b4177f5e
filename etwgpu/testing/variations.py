"""Calls that try each dynamic size at its bounds and at awkward values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from etwgpu.ir import sym
from etwgpu.ir.graph import InputSpec, TensorType
from etwgpu.ir.signature import Signature
from etwgpu.runtime.graphs.binding import bind
from etwgpu.runtime.methods import arguments

# Just past a vector, around a subgroup pair, and just past a workgroup.
AWKWARD = (3, 63, 65, 257)
# Eager has to run each call too, so the inputs grow to this many elements or to 4 times the example's.
MAX_ELEMENTS = 1 << 20


# A bound above this stands for none.
UNBOUNDED = 1 << 60


def variations(signature: Signature, call: Any, left_out: list[str]) -> Iterator[Any]:
    """`call` with one dynamic size changed at a time, and then with all at their lower bounds.

    `left_out` gains a line for each one that is too large to try.
    """
    leaves = arguments.flatten(signature, *call)
    sized = [(p, x) for p, x in zip(signature.inputs, leaves) if isinstance(p.type, TensorType | sym.Sym)]
    specs = [InputSpec(0, p.name, p.type) for p, _ in sized]  # type: ignore[arg-type]
    example = bind(specs, [arguments.convert(p, x) for p, x in sized])
    shapes = [spec.type.shape if isinstance(spec.type, TensorType) else (spec.type,) for spec in specs]
    atoms = {atom.name: atom for shape in shapes for size in shape for atom in sym.symbols(size)}

    def elements(symbols: Mapping[str, int]) -> int:
        return sum(math.prod(sym.evaluate(size, symbols) for size in shape) for shape in shapes)

    choices = [
        example | {name: value}
        for name, atom in sorted(atoms.items())
        for value in (atom.lo, example[name] + 1, *AWKWARD, atom.hi)
        if atom.lo <= value <= min(atom.hi, UNBOUNDED)
    ]
    seen = [example]
    generator = torch.Generator().manual_seed(0)
    most = max(MAX_ELEMENTS, 4 * elements(example))
    for symbols in [*choices, {name: atom.lo for name, atom in atoms.items()}]:
        if symbols in seen:
            continue
        seen.append(symbols)
        if elements(symbols) > most or max(symbols.values()) > most:
            sizes = ("x".join(str(sym.evaluate(size, symbols)) for size in shape) for shape in shapes)
            left_out.append(f"({', '.join(size or 'scalar' for size in sizes)}): too large to make up")
        else:
            new = [_resized(x, p.type, symbols, generator) for p, x in zip(signature.inputs, leaves)]
            yield _replaced(signature, call, new)


def _resized(value: Any, kind: Any, symbols: Mapping[str, int], generator: torch.Generator) -> Any:
    """Takes all elements from the example, so that token ids, masks and variances stay valid."""
    if not isinstance(kind, TensorType):
        return sym.evaluate(kind, symbols) if isinstance(kind, sym.Sym) else value
    shape = [sym.evaluate(size, symbols) for size in kind.shape]
    if shape == list(value.shape):
        return value
    if not value.numel():
        return value.new_zeros(shape)
    if value.is_floating_point():
        # Repeated rows would hide a wrong index.
        return value.flatten()[torch.randint(value.numel(), shape, generator=generator)]
    for dim, size in enumerate(shape):
        value = value.index_select(dim, torch.arange(size) % value.shape[dim])
    return value


def _replaced(signature: Signature, call: Any, leaves: list[Any]) -> Any:
    """A call with the structure of `call`, and with `leaves`, which are in the signature's order."""
    old, structure = pytree.tree_flatten(call)
    order = arguments.flatten(signature, *pytree.tree_unflatten(range(len(old)), structure))
    placed = dict(zip(order, leaves))
    return pytree.tree_unflatten([placed.get(i, leaf) for i, leaf in enumerate(old)], structure)
