"""How the values of each dtype are spelled."""

import math
import struct

from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, F32, I32, I64, U32, widened
from etwgpu.shaders.wgsl.module import Module

C64 = DType.complex64
_REGISTERS = {F32: "f32", I32: "i32", U32: "u32", BOOL: "bool", I64: "vec2u", C64: "vec2f"}
_SUFFIXES = {BOOL: "bool", DType.bfloat16: "bf16"}


def register(dtype: DType) -> str:
    """The WGSL type that holds a value of `dtype`."""
    return _REGISTERS[widened(dtype)]


def register_bytes(dtype: DType) -> int:
    return max(widened(dtype).itemsize, 4)


def suffix(dtype: DType) -> str:
    """What ends the names of the library's functions for `dtype`."""
    return _SUFFIXES.get(dtype) or f"{dtype.name[0]}{8 * dtype.itemsize}"


def variable(text: str, dtype: DType) -> Expr:
    """A WGSL value that must not change while the expression is in use."""
    return expr.make("variable", dtype, detail=text)


def literal(module: Module, value: complex, dtype: DType) -> str:
    dtype = widened(dtype)
    if dtype is BOOL:
        return str(value).lower()
    if dtype is C64:
        return f"vec2f({literal(module, value.real, F32)}, {literal(module, value.imag, F32)})"
    if dtype is I64:
        assert isinstance(value, int)
        return f"vec2u({value % 2**32}u, {value % 2**64 >> 32}u)"
    if dtype is F32 and not math.isfinite(value.real):
        (bits,) = struct.unpack("I", struct.pack("f", value))
        return f"{module.library_function('bits')}({bits:#x}u)"
    text = f"{value!r}{suffix(dtype)[0]}"
    return f"{register(dtype)}({value!r})" if text.startswith("-") else text
