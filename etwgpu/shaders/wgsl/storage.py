"""Tensors in memory, and the WGSL that reaches their 32-bit words."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, TypeAlias

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.sym import Size
from etwgpu.plan.target import Target

MAX_INDEX = 2**31 - 1
WORDS = {1: "u32", 2: "vec2u", 4: "vec4u"}
# `blend` replaces the bits of a mask. `swap` compares and exchanges, and says whether it succeeded.
AccessKind: TypeAlias = Literal["load", "store", "blend", "swap"]


@dataclass(eq=False)
class Storage:
    """Dense elements with dimensions in `order`, outermost first, over `segments` buffers."""

    dtype: DType
    shape: Index
    order: tuple[int, ...]
    segments: int

    @classmethod
    def of(cls, dtype: DType, shape: Index, target: Target, order: tuple[int, ...] = ()) -> "Storage":
        count = sym.typical(sym.product(shape))
        if count > MAX_INDEX:
            raise Unsupported(f"a tensor has {count:,} elements, and the limit is {MAX_INDEX:,}")
        segments = max(-(-count * dtype.itemsize // target.segment_bytes), 1)
        return cls(dtype, shape, order or tuple(range(len(shape))), segments)

    @property
    def nbytes(self) -> Size:
        return sym.product(self.shape) * self.dtype.itemsize

    def offset(self, index: Index) -> Size:
        return shapes.flatten([index[d] for d in self.order], [self.shape[d] for d in self.order])

    def load(self, index: Index) -> Expr:
        return expr.make("load", self.dtype, sizes=(self.offset(index),), detail=self)


def accessor_name(name: str, kind: AccessKind, width: int) -> str:
    return f"{name}_{kind}{width}"


def declare(
    name: str, binding: int, segments: int, segment_bytes: int, accesses: Set[tuple[AccessKind, int]]
) -> str:
    """The bindings of one storage, and a function for each access, whose position counts `width` words."""
    atomic = any(kind in ("blend", "swap") for kind, _ in accesses)
    # Writing one component of a vector may touch the others, so the narrowest store sets the type.
    stores = [width for kind, width in accesses if kind != "load"]
    unit = min(stores) if stores else max(width for _, width in accesses)
    element = "atomic<u32>" if atomic else WORDS[unit]
    mode = "read_write" if stores else "read"
    lines = [
        f"@group(0) @binding({binding + segment}) var<storage, {mode}> {name}_{segment}: array<{element}>;"
        for segment in range(segments)
    ]
    for kind, width in sorted(accesses):
        signature = {
            "load": f"(i: i32) -> {WORDS[width]}",
            "store": f"(i: i32, v: {WORDS[width]})",
            "blend": "(i: i32, mask: u32, v: u32)",
            "swap": "(i: i32, old: u32, v: u32) -> bool",
        }[kind]
        span = segment_bytes // (4 * width)
        lines.append(f"fn {accessor_name(name, kind, width)}{signature} {{")
        for segment in reversed(range(segments)):
            at = f"(i - {segment * span})" if segment else "i"
            body = _access(kind, width, f"{name}_{segment}", at, unit, atomic)
            leave = " return;" if kind in ("store", "blend") else ""
            lines.append(f"    if (i >= {segment * span}) {{ {body}{leave} }}" if segment else f"    {body}")
        lines.append("}")
    return "\n".join(lines)


def _access(kind: AccessKind, width: int, array: str, at: str, unit: int, atomic: bool) -> str:
    if kind == "blend":
        return f"atomicAnd(&{array}[{at}], ~mask); atomicOr(&{array}[{at}], v);"
    if kind == "swap":
        return f"return atomicCompareExchangeWeak(&{array}[{at}], old, v).exchanged;"
    if width < unit:
        per = unit // width
        places = [f"{array}[u32({at}) / {per}u][u32({at}) % {per}u * {width}u + {n}u]" for n in range(width)]
    elif width == unit:
        places = [f"{array}[{at}]"]
    else:
        places = [f"{array}[{at} * {width // unit} + {n}]" for n in range(width // unit)]
    if kind == "load":
        return f"return {WORDS[width]}({', '.join(f'atomicLoad(&{p})' if atomic else p for p in places)});"
    parts = ["v"] if width == unit else ["v." + "xyzw"[n : n + unit] for n in range(0, width, unit)]
    return " ".join(f"atomicStore(&{p}, {v});" if atomic else f"{p} = {v};" for p, v in zip(places, parts))
