"""Turns expressions into the statements of a WGSL function. A shared term is written once."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import BOOL, F32, I32, I64, U32, widened
from etwgpu.ir.sym import Size
from etwgpu.shaders.wgsl import library
from etwgpu.shaders.wgsl.storage import WORDS, Storage

if TYPE_CHECKING:
    from etwgpu.shaders.wgsl.module import Module

C64 = DType.complex64
REGISTERS = {F32: "f32", I32: "i32", U32: "u32", BOOL: "bool", I64: "vec2u", C64: "vec2f"}
_SUFFIXES = {BOOL: "bool", DType.bfloat16: "bf16"}
_WORDS, _BITS = (I32, U32), (I32, U32, I64)
# Any other op is the library function named after it and its operands' type.
_OPERATORS = {
    (op, dtype): form
    for op, form, dtypes in [
        ("add", "{} + {}", (*_WORDS, F32, C64)),
        ("sub", "{} - {}", (*_WORDS, F32, C64)),
        ("mul", "{} * {}", (*_WORDS, F32)),
        ("div", "{} / {}", (F32,)),
        ("fma", "fma({}, {}, {})", (F32,)),
        ("neg", "-{}", (I32, F32, C64)),
        ("lt", "{} < {}", _WORDS),
        ("le", "{} <= {}", _WORDS),
        ("eq", "{} == {}", (*_WORDS, BOOL)),
        ("and", "{} & {}", (*_BITS, BOOL)),
        ("or", "{} | {}", (*_BITS, BOOL)),
        ("xor", "{} ^ {}", _BITS),
        ("xor", "{} != {}", (BOOL,)),
        ("not", "~{}", _BITS),
        ("not", "!{}", (BOOL,)),
    ]
    for dtype in dtypes
}


def register(dtype: DType) -> str:
    return REGISTERS[widened(dtype)]


def suffix(dtype: DType) -> str:
    return _SUFFIXES.get(dtype) or f"{dtype.name[0]}{8 * dtype.itemsize}"


def variable(text: str, dtype: DType) -> Expr:
    """A WGSL value that must not change while the expression is in use."""
    return expr.make("variable", dtype, detail=text)


def literal(value: Any, dtype: DType) -> str:
    dtype = widened(dtype)
    if dtype is BOOL:
        return str(value).lower()
    if dtype is I64:
        return f"vec2u({value % 2**32}u, {value % 2**64 >> 32}u)"
    if dtype is C64:
        return f"vec2f({literal(value.real, F32)}, {literal(value.imag, F32)})"
    if dtype is F32 and not math.isfinite(value):
        return f"bits({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"
    text = f"{value!r}{suffix(dtype)[0]}"
    return f"{register(dtype)}({value!r})" if text.startswith("-") else text


def _split(size: Size) -> tuple[Size, int]:
    """The part that varies, and the constant."""
    offset = next((scale for factors, scale in sym.terms(size) if not factors), 0)
    return size - offset, offset


class Code:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._depth = 1
        # By its name: the text of each load, its words, and whether it is outside every block.
        self.loads: dict[str, tuple[str, int, bool]] = {}
        self._branches: dict[Expr, list[Expr]] = {}

    def text(self) -> str:
        return "\n".join(self._lines)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        outer, self._depth = len(self._names), self._depth + 1
        yield
        # What the block named ends with it.
        while len(self._names) > outer:
            self._names.popitem()
        self._depth -= 1
        self.line("}")

    def let(self, text: str) -> str:
        """A name for the value of `text`, which is computed once in a scope."""
        if text not in self._names:
            self._names[text] = next(self.module.names)
            self.line(f"let {self._names[text]} = {text};")
        return self._names[text]

    def define(self, name: str, extent: Size, text: str) -> Size:
        """An index whose value `text` lies in `range(extent)`."""
        self.line(f"let {name} = {text};")
        return sym.index(name, extent)

    # Index arithmetic

    def index(self, size: Size) -> str:
        if not sym.indices(size):
            return self.module.size(size)
        if size not in self._names:
            base, offset = _split(size)
            if offset:
                text = f"{self.index(base)} + {self.module.size(offset)}"
            else:
                # Terms of a loop's `step` come last, so that drivers lift the others out of the loop.
                terms = sorted(sym.by_index(size).items(), key=lambda term: _in_loop(term[0]))
                text = " + ".join(self._term(factors, scale) for factors, scale in terms)
            self._names[size] = text if text.isidentifier() else self.let(text)
        return self._names[size]

    def _term(self, factors: sym.Monomial, scale: Size) -> str:
        scaled = [self.module.size(scale)] if scale != 1 or not factors else []
        return " * ".join([*map(self._atom, factors), *scaled])

    def _atom(self, atom: sym.Atom) -> str:
        if atom.op == "index":
            self.module.gathers |= atom.source is not None
            return atom.name if atom.source is None else self.value(atom.source)
        if atom.op in ("positive", "zero"):
            return self.let(f"i32({self.condition(sym.of(atom))})")
        if atom.op == "where":
            test, yes, no = atom.args
            return self.let(f"select({self.index(no)}, {self.index(yes)}, {self.condition(test)})")
        a, b = map(self.index, atom.args)
        if atom.op in ("min", "max"):
            return self.let(f"{atom.op}({a}, {b})")
        if all(map(sym.never_negative, atom.args)):
            return self.let(f"i32(u32({a}) {'/' if atom.op == 'floordiv' else '%'} u32({b}))")
        return self.let(f"index_{atom.op.removeprefix('floor')}({a}, {b})")

    def condition(self, size: Size) -> str:
        """Whether a size is not zero, as a bool."""
        (factors, _), *others = sym.terms(size)
        if others or not sym.indices(size):
            return self.let(f"{self.index(size)} != 0")
        forms = {"positive": "{} > 0", "zero": "{} == 0"}
        tests = [
            self.let(forms[atom.op].format(self.index(atom.args[0])))
            if atom.op in forms and atom.indices
            else self.let(f"{self.index(sym.of(atom))} != 0")
            for atom in factors
        ]
        return tests[0] if len(tests) == 1 else self.let(" & ".join(tests))

    # Values

    def values(self, roots: Sequence[Expr]) -> list[str]:
        """Several values at once. Their branches on one condition share an `if`, and so its loads."""
        outer, self._branches = self._branches, {}
        seen, stack = set(roots), list(reversed(roots))
        while stack:
            node = stack.pop()
            if node not in self._names:
                if node.op == "branch":
                    self._branches.setdefault(node.args[0], []).append(node)
                fresh = [arg for arg in node.args[: 1 if node.op == "branch" else None] if arg not in seen]
                seen.update(fresh)
                stack += fresh
        names = [self.value(root) for root in roots]
        self._branches = outer
        return names

    def value(self, node: Expr) -> str:
        if node not in self._names:
            self._names[node] = self._compute(node)
        return self._names[node]

    def _compute(self, node: Expr) -> str:
        op, dtype = node.op, node.dtype
        if op == "const":
            return literal(node.detail, dtype)
        if op == "variable":
            return str(node.detail)
        if op == "size":
            return self.condition(node.sizes[0]) if dtype is BOOL else self.index(node.sizes[0])
        if op == "load":
            return self._load(node.detail, node.sizes[0])
        if op == "word" and (found := self.words(node.detail, node.sizes[0])):
            return found[0]
        if op == "branch" and not self._may_take_both(node):
            return self._branch(node)
        args = [self.value(arg) for arg in node.args]
        if all(arg.op == "const" for arg in node.args):
            # WGSL rejects a constant expression that overflows; a `let` defers it to run time.
            args = [self.let(arg) for arg in args]
        if op == "after":
            return args[-1]
        if op == "pack" and node.detail is DType.float16 and len(args) == 2:
            # The terms of a float16 product, which must be in range anyway.
            return self.let(f"pack2x16float(vec2f({', '.join(args)}))")
        if op == "pack":
            return self.let(_packed(args, node.detail))
        source = widened(node.args[0].dtype)
        if op == "cast":
            text = args[0]
            if source is not widened(dtype):
                text = self._call(f"cast_{suffix(source)}", widened(dtype), args)
            return text if widened(dtype) is dtype else self._call("round", dtype, [text])
        if op == "bitcast":
            return self.let(f"bitcast<{register(dtype)}>({args[0]})")
        if op in ("select", "branch"):
            return self.let(f"select({args[2]}, {args[1]}, {args[0]})")
        if op == "checked":
            (message, wrap), (size,) = node.detail, node.sizes
            rest = f"{self.index(size)}, {literal(wrap, BOOL)}, {self.module.fault(message, size)}u"
            return self.let(f"index_checked({args[0]}, {rest})")
        if source is F32 and op in ("sub", "div", "quotient") and args[0] == args[1]:
            # Compilers take these for 0 and 1, even where the answer is NaN.
            args[1] = self._call("settled", F32, args[1:])
        form = _OPERATORS.get((op, source))
        return self.let(form.format(*args)) if form else self._call(op, source, args)

    def _call(self, op: str, dtype: DType, args: Sequence[str]) -> str:
        name = f"{op}_{suffix(dtype)}"
        if name not in library.library():
            raise Unsupported(f"the shader library has no {op} for {dtype}")
        return self.let(f"{name}({', '.join(args)})")

    def _may_take_both(self, branch: Expr) -> bool:
        """SwiftShader's time to compile a loop doubles with each `if` in it. A browser bounds all loads."""
        sides = (part for side in branch.args[1:] for part in expr.walk(side))
        return self.module.job.target.swiftshader and all(part.op != "checked" for part in sides)

    def _branch(self, node: Expr) -> str:
        test = self.value(node.args[0])
        siblings = self._branches.get(node.args[0], [])
        together = [n for n in dict.fromkeys([node, *siblings]) if n not in self._names]
        names = [next(self.module.names) for _ in together]
        for name, member in zip(names, together):
            self.line(f"var {name}: {register(member.dtype)};")
        for side, header in ((1, f"if ({test})"), (2, "else")):
            with self.block(header):
                for name, value in zip(names, self.values([member.args[side] for member in together])):
                    self.line(f"{name} = {value};")
        self._names.update(zip(together, names))
        return names[0]

    # Memory

    def words(self, place: Storage, byte: Size, count: int = 1) -> tuple[str, int] | None:
        """The `count` words around `byte` and its offset in them, if that offset is fixed.

        They come from the widest aligned load, which the neighbouring elements then share.
        """
        base, offset = _split(byte)
        width = next((w for w in (4, 2, 1) if w >= count and sym.divides(4 * w, base)), None)
        if width is None:
            return None
        at = self.index(sym.floordiv(byte, 4 * width))
        loaded, first = self._fetch(place, width, at), offset // 4 % width
        return loaded if width == count else f"{loaded}.{'xyzw'[first : first + count]}", offset % 4

    def _fetch(self, place: Storage, width: int, at: str) -> str:
        name = self.let(text := f"{self.module.accessor(place, 'load', width)}({at})")
        self.loads.setdefault(name, (text, width, self._depth == 1))
        return name

    def _load(self, place: Storage, flat: Size) -> str:
        dtype, itemsize = place.dtype, place.dtype.itemsize
        found = self.words(place, flat * itemsize, max(itemsize // 4, 1))
        if found is None:
            at, shift = self.lane(flat, itemsize)
            return self._call("unpack", dtype, [f"{self._fetch(place, 1, at)} >> {shift}"])
        word, offset = found
        if itemsize >= 4:
            return self.let(f"bitcast<{register(dtype)}>({word})")
        if dtype is DType.float16:
            return f"{self.let(f'unpack2x16float({word})')}.{'xy'[offset // 2]}"
        return self._call("unpack", dtype, [f"{word} >> {8 * offset}u" if offset else word])

    def lane(self, flat: Size, itemsize: int) -> tuple[str, str]:
        """The word that holds a narrow element, and its first bit there."""
        at, per = self.let(f"u32({self.index(flat)})"), 4 // itemsize
        return f"i32({at} / {per}u)", self.let(f"{at} % {per}u * {8 * itemsize}u")

    def store(self, results: Mapping[Storage, Sequence[tuple[Index, Expr]]]) -> None:
        """Writes elements. Four aligned neighbours go as whole words; narrow loners, atomically."""
        self.values([value for lanes in results.values() for _, value in lanes])
        for place, lanes in results.items():
            flats, values = [place.offset(i) for i, _ in lanes], [self.value(v) for _, v in lanes]
            together = len(flats) in (2, 4) and sym.divides(len(flats), flats[0])
            if together and all(flat - flats[0] == n for n, flat in enumerate(flats)):
                self._store(place, flats[0], values)
            else:
                for flat, value in zip(flats, values):
                    self._store(place, flat, [value])

    def _store(self, place: Storage, flat: Size, values: list[str]) -> None:
        dtype, itemsize = place.dtype, place.dtype.itemsize
        nbytes = len(values) * itemsize
        if nbytes > 16:
            self._store(place, flat, values[:2])
            self._store(place, flat + 2, values[2:])
            return
        if itemsize >= 4:
            words = [f"bitcast<{WORDS[itemsize // 4]}>({value})" for value in values]
        else:
            per = 4 // itemsize
            words = [_packed(values[n : n + per], dtype) for n in range(0, len(values), per)]
        if nbytes < 4:
            at, shift = self.lane(flat, itemsize)
            mask = f"{256**nbytes - 1:#x}u << {shift}"
            self.line(f"{self.module.accessor(place, 'blend')}({at}, {mask}, ({words[0]}) << {shift});")
        else:
            store, first = self.module.accessor(place, "store", nbytes // 4), sym.floordiv(flat, len(values))
            self.line(f"{store}({self.index(first)}, {WORDS[nbytes // 4]}({', '.join(words)}));")


def _packed(values: Sequence[str], dtype: DType) -> str:
    return " | ".join(
        f"(pack_{suffix(dtype)}({v}) << {8 * n * dtype.itemsize}u)" for n, v in enumerate(values)
    )


def _in_loop(factors: sym.Monomial) -> bool:
    return any(index.name == "step" for atom in factors for index in atom.indices)
