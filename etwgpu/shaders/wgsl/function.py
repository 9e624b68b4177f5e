"""Turns expressions into the statements of a WGSL function. A shared term is written once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import BOOL, F32, I32, I64, U32, widened
from etwgpu.ir.sym import Size
from etwgpu.shaders.wgsl import fences
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import C64, literal, register, suffix
from etwgpu.shaders.wgsl.statements import Statements
from etwgpu.shaders.wgsl.storage import MAX_INDEX, WORDS, Storage

_WORDS = (I32, U32)
_BITS = (I32, U32, I64)
# Any other arithmetic is the library function named after the op and its operands' type.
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


@dataclass(frozen=True)
class Load:
    """The `width` aligned words of `place` that hold `byte`."""

    place: Storage
    width: int
    byte: Size


class Code(Statements):
    """With `held`, an earlier function has made the same expressions' checks, and these of their loads."""

    def __init__(self, module: Module, held: Mapping[Load, str] | None = None) -> None:
        super().__init__(module)
        # The name of each load outside all blocks, and whether there are others. Neither counts the loads
        # of indices.
        self.loads: dict[Load, str] = {}
        self.loads_in_blocks = False
        self._held = held or {}
        self._in_address = False
        self._branches: dict[Expr, list[Expr]] = {}

    # Index arithmetic

    def index(self, size: Size) -> str:
        if not sym.indices(size):
            return self.module.size(size)
        if size not in self._names:
            base, offset = _split(size)
            if offset:
                text = f"{self.index(base)} + {self.module.size(offset)}"
            else:
                terms = sorted(sym.by_index(size).items(), key=lambda term: self._is_in_loop(term[0]))
                text = " + ".join(self._term(factors, scale) for factors, scale in terms)
            self._names[size] = text if text.isidentifier() else self.let(text)
        return self._names[size]

    def _exact(self, size: Size) -> str:
        """An index whose value matters, and not only its low 32 bits."""
        self.module.exact_indices[size] = None
        return self.index(size)

    def _is_in_loop(self, factors: sym.Monomial) -> bool:
        return any(atom.indices & self._loop_indices for atom in factors)

    def _term(self, factors: sym.Monomial, scale: Size) -> str:
        scaled = [self.module.size(scale)] if scale != 1 or not factors else []
        return " * ".join([*map(self._atom, factors), *scaled])

    def _atom(self, atom: sym.Atom) -> str:
        if atom.op == "index":
            return atom.name if atom.source is None else self._gathered(atom)
        if atom.op in ("positive", "zero"):
            return self.let(f"i32({self.condition(sym.of(atom))})")
        if atom.op == "where":
            test, yes, no = atom.args
            return self.let(f"select({self.index(no)}, {self.index(yes)}, {self.condition(test)})")
        a, b = map(self._exact, atom.args)
        if atom.op in ("min", "max"):
            return self.let(f"{atom.op}({a}, {b})")
        divisor = atom.args[1]
        if not sym.low(divisor) <= 0 <= sym.high(divisor):
            return self._divide(atom, a, b)
        # The size of an empty tensor. What a GPU makes of a division by zero is undefined.
        result = self._divide(atom, a, self.let(f"select({b}, 1, {b} == 0)"))
        return self.let(f"select({result}, 0, {b} == 0)") if atom.op == "floordiv" else result

    def _divide(self, atom: sym.Atom, a: str, b: str) -> str:
        if all(map(sym.never_negative, atom.args)):
            return self.let(f"i32(u32({a}) {'/' if atom.op == 'floordiv' else '%'} u32({b}))")
        return self.call("index_div" if atom.op == "floordiv" else "index_mod", a, b)

    def _gathered(self, atom: sym.Atom) -> str:
        """An index that is data. It is held in its range, so that the shader needs no bounds checks."""
        (extent,) = atom.args
        position = self._address(atom.source)
        if atom.source.op == "checked" and atom.source.sizes == (extent,):
            return position
        last = min(extent - 1, MAX_INDEX) if isinstance(extent, int) else extent - 1
        return self.let(f"i32(min(u32({position}), u32({self.index(last)})))")

    def _address(self, node: Expr) -> str:
        outer = self._in_address
        self._in_address = True
        name = self.value(node)
        self._in_address = outer
        return name

    def condition(self, size: Size) -> str:
        """Whether a size is not zero, as a bool."""
        (factors, _), *others = sym.terms(size)
        if others or not sym.indices(size):
            return self.let(f"{self._exact(size)} != 0")
        forms = {"positive": "{} > 0", "zero": "{} == 0"}
        tests = [
            self.let(forms[atom.op].format(self._exact(atom.args[0])))
            if atom.op in forms and atom.indices
            else self.let(f"{self.index(sym.of(atom))} != 0")
            for atom in factors
        ]
        return tests[0] if len(tests) == 1 else self.let(" & ".join(tests))

    # Values

    def values(self, roots: Sequence[Expr]) -> list[str]:
        """Several values at once. Their branches on one condition share an `if`, and so its loads."""
        outer = self._branches
        self._branches = {}
        seen = set(roots)
        stack = list(reversed(roots))
        while stack:
            node = stack.pop()
            if node not in self._names:
                if node.op == "branch":
                    self._branches.setdefault(node.args[0], []).append(node)
                outside_blocks = node.args[:1] if node.op in ("branch", "sum") else node.args
                fresh = [arg for arg in outside_blocks if arg not in seen]
                seen.update(fresh)
                stack += fresh
        names = [self.value(root) for root in roots]
        self._branches = outer
        return names

    def value(self, node: Expr) -> str:
        if node not in self._names:
            self._names[node] = _RULES.get(node.op, Code._arithmetic)(self, node)
        return self._names[node]

    def call(self, function: str, *args: str) -> str:
        """The result of a library function."""
        return self.let(f"{self.module.library_function(function)}({', '.join(args)})")

    def _operands(self, node: Expr) -> list[str]:
        args = [self.value(arg) for arg in node.args]
        if all(arg.op == "const" for arg in node.args):
            # WGSL rejects a constant expression that overflows; a `let` defers it to run time.
            return [self.let(arg) for arg in args]
        return args

    def _const(self, node: Expr) -> str:
        return literal(self.module, node.detail, node.dtype)

    def _variable(self, node: Expr) -> str:
        return str(node.detail)

    def _size(self, node: Expr) -> str:
        return self.condition(node.sizes[0]) if node.dtype is BOOL else self._exact(node.sizes[0])

    def _after(self, node: Expr) -> str:
        effect, value = node.args
        if not self._held:
            self._address(effect)
        return self.value(value)

    def _checked(self, node: Expr) -> str:
        (position,) = self._operands(node)
        message, wrap = node.detail
        (size,) = node.sizes
        wraps = literal(self.module, wrap, BOOL)
        return self.call("index_checked", position, self.index(size), wraps, self.module.fault(message, size))

    def _cast(self, node: Expr) -> str:
        (text,) = self._operands(node)
        source = widened(node.args[0].dtype)
        target = widened(node.dtype)
        if source is not target:
            text = self.call(f"cast_{suffix(source)}_{suffix(target)}", text)
        return text if target is node.dtype else self.call(f"round_{suffix(node.dtype)}", text)

    def _bitcast(self, node: Expr) -> str:
        return self.let(f"bitcast<{register(node.dtype)}>({self._operands(node)[0]})")

    def _pack(self, node: Expr) -> str:
        args = self._operands(node)
        if node.detail is DType.float16 and len(args) == 2:
            # The terms of a float16 product. WGSL leaves open what becomes of one that is out of range.
            return self.let(f"pack2x16float(vec2f({', '.join(args)}))")
        return self.let(self._packed(args, node.detail))

    def _select(self, node: Expr) -> str:
        test, yes, no = self._operands(node)
        return self.let(f"select({no}, {yes}, {test})")

    def _branch(self, node: Expr) -> str:
        if self._may_take_both(node):
            return self._select(node)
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

    def _sum(self, node: Expr) -> str:
        count, term = node.args
        stop = self.value(count)
        total = next(self.module.names)
        # Inside a loop, wgpu gives a variable its zero only once, unless that is written out.
        self.line(f"var {total} = 0.0f;")
        with self.loop(node.detail, "0", stop):
            self.line(f"{total} += {self.values([term])[0]};")
        return total

    def _may_take_both(self, branch: Expr) -> bool:
        """SwiftShader's time to compile a loop doubles with each `if` in it. A browser bounds all loads."""
        sides = (part for side in branch.args[1:] for part in expr.walk(side))
        return self.module.target.swiftshader and all(part.op != "checked" for part in sides)

    def _arithmetic(self, node: Expr) -> str:
        args = self._operands(node)
        dtype = widened(node.args[0].dtype)
        for n, operand in enumerate(node.args):
            if dtype is F32 and fences.is_fenced(operand, node):
                args[n] = self.call("settled_f32", args[n])
        is_repeated = node.op in ("sub", "div", "quotient") and args[0] == args[1]
        if dtype is F32 and (is_repeated or fences.may_be_zero_over_zero(node)):
            # Compilers take x - x for 0 and x / x for 1, even where the answer is NaN.
            args[1] = self.call("settled_f32", args[1])
        if form := _OPERATORS.get((node.op, dtype)):
            return self.let(form.format(*args))
        return self.call(f"{node.op}_{suffix(dtype)}", *args)

    # Memory

    def words(self, place: Storage, byte: Size, count: int = 1) -> tuple[str, int] | None:
        """The `count` words around `byte` and its offset in them, if that offset is fixed.

        They come from the widest aligned load, which the neighbouring elements then share.
        """
        base, offset = _split(byte)
        width = next((w for w in (4, 2, 1) if w >= count and sym.divides(4 * w, base)), None)
        if width is None:
            return None
        at = sym.floordiv(byte, 4 * width)
        load = Load(place, width, at * (4 * width))
        loaded = self._held.get(load) or self._fetch(load, self.index(at))
        first = offset // 4 % width
        return loaded if width == count else f"{loaded}.{'xyzw'[first : first + count]}", offset % 4

    def _fetch(self, load: Load, at: str) -> str:
        name = self.let(f"{self.module.accessor(load.place, 'load', load.width)}({at})")
        if not self._in_address and load not in self.loads:
            if self._depth:
                self.loads_in_blocks = True
            else:
                self.loads[load] = name
        return name

    def _word(self, node: Expr) -> str:
        found = self.words(node.detail, node.sizes[0])
        assert found, "a word is aligned"
        return found[0]

    def _load(self, node: Expr) -> str:
        place: Storage = node.detail
        (flat,) = node.sizes
        itemsize = place.dtype.itemsize
        unpack = f"unpack_{suffix(place.dtype)}"
        found = self.words(place, flat * itemsize, max(itemsize // 4, 1))
        if found is None:
            at, shift = self._lane(flat, itemsize)
            load = Load(place, 1, flat * itemsize)
            return self.call(unpack, f"{self._held.get(load) or self._fetch(load, at)} >> {shift}")
        word, offset = found
        if itemsize >= 4:
            return self.let(f"bitcast<{register(place.dtype)}>({word})")
        if place.dtype is DType.float16:
            return f"{self.let(f'unpack2x16float({word})')}.{'xy'[offset // 2]}"
        return self.call(unpack, f"{word} >> {8 * offset}u" if offset else word)

    def _lane(self, flat: Size, itemsize: int) -> tuple[str, str]:
        """The word that holds a narrow element, and its first bit there."""
        at = self.let(f"u32({self.index(flat)})")
        per_word = 4 // itemsize
        return f"i32({at} / {per_word}u)", self.let(f"{at} % {per_word}u * {8 * itemsize}u")

    def store(self, results: Mapping[Storage, Sequence[tuple[Index, Expr]]]) -> None:
        """Writes elements. Four aligned neighbours go as whole words; narrow loners, atomically.

        All values are computed first, so a result may take the place of what it was made from.
        """
        self.values([value for lanes in results.values() for _, value in lanes])
        for place, lanes in results.items():
            flats = [place.offset(index) for index, _ in lanes]
            values = [self.value(value) for _, value in lanes]
            together = len(flats) in (2, 4) and sym.divides(len(flats), flats[0])
            if together and all(flat - flats[0] == n for n, flat in enumerate(flats)):
                self._store(place, flats[0], values)
            else:
                for flat, value in zip(flats, values):
                    self._store(place, flat, [value])

    def _store(self, place: Storage, flat: Size, values: list[str]) -> None:
        itemsize = place.dtype.itemsize
        nbytes = len(values) * itemsize
        if nbytes > 16:
            self._store(place, flat, values[:2])
            self._store(place, flat + 2, values[2:])
            return
        if itemsize >= 4:
            words = [f"bitcast<{WORDS[itemsize // 4]}>({value})" for value in values]
        elif place.dtype is DType.float16 and len(values) == 4 and not self.module.target.swiftshader:
            words = [self.call("pack_four_f16", f"vec4f({', '.join(values)})")]
        else:
            per_word = 4 // itemsize
            starts = range(0, len(values), per_word)
            words = [self._packed(values[n : n + per_word], place.dtype) for n in starts]
        if nbytes < 4:
            at, shift = self._lane(flat, itemsize)
            mask = f"{256**nbytes - 1:#x}u << {shift}"
            self.line(f"{self.module.accessor(place, 'blend')}({at}, {mask}, ({words[0]}) << {shift});")
        else:
            store = self.module.accessor(place, "store", nbytes // 4)
            first = self.index(sym.floordiv(flat, len(values)))
            self.line(f"{store}({first}, {WORDS[nbytes // 4]}({', '.join(words)}));")

    def _packed(self, values: Sequence[str], dtype: DType) -> str:
        pack = self.module.library_function(f"pack_{suffix(dtype)}")
        return " | ".join(f"({pack}({value}) << {8 * n * dtype.itemsize}u)" for n, value in enumerate(values))


# How each op that is not arithmetic is written.
_RULES: dict[str, Callable[[Code, Expr], str]] = {
    "const": Code._const,
    "variable": Code._variable,
    "size": Code._size,
    "load": Code._load,
    "word": Code._word,
    "pack": Code._pack,
    "cast": Code._cast,
    "bitcast": Code._bitcast,
    "select": Code._select,
    "branch": Code._branch,
    "sum": Code._sum,
    "checked": Code._checked,
    "after": Code._after,
}


class Function(Code):
    """A function of an index for each of `extents`, and then of the WGSL parameters `values`."""

    def __init__(
        self,
        module: Module,
        extents: Mapping[str, Size],
        values: Sequence[str] = (),
        held: Mapping[Load, str] | None = None,
    ) -> None:
        super().__init__(module, held)
        self.indices: Index = tuple(sym.index(name, extent) for name, extent in extents.items())
        self._parameters = [*(f"{name}: i32" for name in extents), *values]

    def declare(self, name: str, returns: str = "") -> str:
        """Adds the lines so far to the module, and gives what calls them."""
        return self.module.function(name, self._parameters, self.text(), returns)


def _split(size: Size) -> tuple[Size, int]:
    """The part that varies, and the constant."""
    offset = next((scale for factors, scale in sym.terms(size) if not factors), 0)
    return size - offset, offset
