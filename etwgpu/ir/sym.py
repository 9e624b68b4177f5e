"""Symbolic integers: dynamic sizes, and the index arithmetic over them.

A `Size` is an `int` or a `Sym`, a polynomial over atoms. Every function here takes either and
returns an `int` whenever ranges decide the result. Equal expressions are one object, so `==` asks
"the same expression?"; `eq` builds the comparison. Conditions are sizes that are 0 or 1.
"""

from __future__ import annotations

import builtins
import itertools
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from etwgpu.errors import Unsupported
from etwgpu.ir import real

INT64_MAX = 2**63 - 1
MAX_TERMS = 4096

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_serial = itertools.count()
_cached = lru_cache(maxsize=1 << 14)


class Atom:
    """A factor of a polynomial: a leaf, or an operation that does not distribute.

    The leaves are "symbol", a dynamic size, and "index", a variable in `range(args[0])`. A leaf
    with a `source` takes its value from tensor data. The `name` of a "real" is its formula.
    """

    __slots__ = ("__weakref__", "args", "hi", "hint", "indices", "lo", "name", "op", "rank", "source")

    op: str
    args: tuple[Size, ...]
    lo: int
    hi: int
    name: str
    hint: int
    source: Any
    indices: frozenset[Atom]
    rank: tuple[int, int]

    def __repr__(self) -> str:
        if self.op in ("symbol", "index"):
            return self.name
        return f"{self.op}({', '.join(map(str, (self.name, *self.args) if self.name else self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Sym:
    """A polynomial with integer coefficients whose value lies in `lo..hi`."""

    __slots__ = ("__weakref__", "hi", "indices", "lo", "terms")

    terms: tuple[tuple[Monomial, int], ...]
    lo: int
    hi: int
    indices: frozenset[Atom]

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, _SIZES) else NotImplemented

    __radd__ = __add__
    __rmul__ = __and__ = __rand__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, _SIZES) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __or__(self, other: Size) -> Size:
        return self + other > 0

    __ror__ = __or__

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    def __gt__(self, other: Size) -> Size:
        return _positive(self - other) if isinstance(other, _SIZES) else NotImplemented

    def __lt__(self, other: Size) -> Size:
        return _positive(other - self) if isinstance(other, _SIZES) else NotImplemented

    def __ge__(self, other: Size) -> Size:
        return self > other - 1

    def __le__(self, other: Size) -> Size:
        return self < other + 1

    def __bool__(self) -> bool:
        raise Unsupported("this argument must be a fixed number, but depends on a dynamic size")

    def __index__(self) -> int:
        return int(bool(self))

    def __repr__(self) -> str:
        parts = (
            "*".join(map(str, factors if scale == 1 and factors else (scale, *factors)))
            for factors, scale in self.terms
        )
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Sym
_SIZES = (int, Sym)
_NO_ATOMS = frozenset[Atom]()


# Construction


def _atom(
    op: str, args: tuple[Size, ...], lo: int, hi: int, name: str = "", hint: int = 0, source: Any = None
) -> Size:
    if lo == hi:
        return lo
    key = (op, args, lo, hi, name, hint, source)
    atom = _interned.get(key)
    if atom is None:
        atom = _interned[key] = Atom()
        atom.op, atom.args, atom.lo, atom.hi, atom.name, atom.hint, atom.source = key
        atom.indices = frozenset([atom]) if op == "index" else frozenset().union(*map(indices, args))
        # Ordered by structure, not by age, so that equal kernels print as equal text.
        digest = hash((zlib.crc32((op + name).encode()), *map(_digest, args)))
        atom.rank = (digest, next(_serial))
    return polynomial({(atom,): 1})


def _digest(x: Size) -> int:
    return x if isinstance(x, int) else hash(tuple((s, *(a.rank[0] for a in f)) for f, s in x.terms))


def _order(term: tuple[Monomial, int]) -> tuple[int, list[tuple[int, int]]]:
    return -len(term[0]), [atom.rank for atom in term[0]]


def polynomial(parts: Terms) -> Size:
    """The sum of `scale * factors` over `parts`."""
    ordered = [term for term in parts.items() if term[1]]
    if len(ordered) > 1:
        ordered.sort(key=_order)
    if not ordered or not ordered[0][0]:
        return int(ordered[0][1]) if ordered else 0
    return _sym(tuple(ordered))


def _sym(ordered: tuple[tuple[Monomial, int], ...]) -> Sym:
    made: Sym | None = _interned.get(ordered)
    if made is None:
        made = Sym()
        lo = 0
        hi = 0
        found = _NO_ATOMS
        for factors, scale in ordered:
            least, most, own = _span(factors)
            lo, hi = (
                (lo + least * scale, hi + most * scale)
                if scale > 0
                else (lo + most * scale, hi + least * scale)
            )
            found = found | own if found else own
        made.terms = ordered
        made.lo = lo
        made.hi = hi
        made.indices = found
        _interned[ordered] = made
    return made


@_cached
def _span(factors: Monomial) -> tuple[int, int, frozenset[Atom]]:
    """The least and the greatest value of a product, and its indices."""
    ends = [1]
    for atom in factors:
        ends = [end * bound for end in ends for bound in (atom.lo, atom.hi)]
        ends = [builtins.min(ends), builtins.max(ends)]
    return ends[0], ends[-1], _NO_ATOMS.union(*(atom.indices for atom in factors))


def symbol(
    name: str, lo: int = 0, hi: int | None = None, hint: int | None = None, source: Any = None
) -> Size:
    """A dynamic size in `lo..hi`. `hint` is a typical value, which steers kernel choice."""
    hi = INT64_MAX if hi is None else hi
    hint = builtins.min(builtins.max(16 if hint is None else hint, lo), hi)
    return _atom("symbol", (), lo, hi, name, hint, source)


@_cached
def index(name: str, extent: Size, source: Any = None) -> Size:
    """A variable in `range(extent)`."""
    # Data in a range of one element or none does not fold to zero, so that reads know to guard it.
    least_top = 1 if source is not None and low(extent) < high(extent) else 0
    return _atom("index", (extent,), 0, builtins.max(high(extent) - 1, least_top), name, 0, source)


# Inspection


def low(x: Size) -> int:
    return x if isinstance(x, int) else x.lo


def high(x: Size) -> int:
    return x if isinstance(x, int) else x.hi


def terms(x: Size) -> Iterable[tuple[Monomial, int]]:
    return (((), x),) if isinstance(x, int) else x.terms


def indices(x: Size) -> frozenset[Atom]:
    """The index variables in `x`."""
    return _NO_ATOMS if isinstance(x, int) else x.indices


@_cached
def symbols(x: Size) -> frozenset[Atom]:
    """The dynamic sizes in `x`."""
    atoms = {atom for factors, _ in terms(x) for atom in factors}
    nested = (symbols(arg) for atom in atoms for arg in atom.args)
    return frozenset(atom for atom in atoms if atom.op == "symbol").union(*nested)


def as_atom(x: Size) -> Atom | None:
    """The atom that `x` consists of, if it is just one."""
    if isinstance(x, Sym) and len(x.terms) == 1:
        factors, scale = x.terms[0]
        if scale == 1 and len(factors) == 1:
            return factors[0]
    return None


@_cached
def of(*factors: Atom) -> Size:
    return polynomial({factors: 1})


@_cached
def by_index(x: Size) -> dict[Monomial, Size]:
    """`x` as a sum of products of index-dependent atoms, each with a factor that has no index."""
    groups: dict[Monomial, Terms] = {}
    for factors, scale in terms(x):
        varying = tuple(atom for atom in factors if atom.indices)
        groups.setdefault(varying, {})[tuple(a for a in factors if not a.indices)] = scale
    return {varying: polynomial(parts) for varying, parts in groups.items()}


@_cached
def _ceiling(x: Size) -> Size:
    """An upper bound of `x` over all values of its indices, in terms of the dynamic sizes."""
    parts: list[Size] = []
    for varying, scale in by_index(x).items():
        if not varying:
            parts.append(scale)
        elif any(atom.lo < 0 for atom in varying) or low(scale) < 0 < high(scale):
            parts.append(high(of(*varying) * scale))
        elif low(scale) >= 0:
            parts.append(scale * product(map(_atom_ceiling, varying)))
        else:
            parts.append(scale * math.prod(atom.lo for atom in varying))
    return total(parts)


def _atom_ceiling(atom: Atom) -> Size:
    if atom.op in ("index", "mod") and low(atom.args[-1]) >= 0 and not indices(atom.args[-1]):
        return atom.args[-1] - 1
    if atom.op == "floordiv" and low(atom.args[1]) >= 0 and not indices(atom.args[1]):
        return floordiv(_ceiling(atom.args[0]), atom.args[1])
    if atom.op == "min":
        return next((arg for arg in atom.args if not indices(arg)), atom.hi)
    return atom.hi


@_cached
def never_negative(x: Size) -> bool:
    return low(x) >= 0 or (bool(indices(x)) and high(_ceiling(-x)) <= 0)


@_cached
def is_wide(x: Size) -> bool:
    """Whether `x` leaves int32 in ordinary use: a product of sizes or any integer, but not a mere length."""
    if isinstance(x, int) or max_magnitude(x) < 2**31:
        return max_magnitude(x) >= 2**31
    if any(atom.lo <= -(2**31) for atom in symbols(x)):
        return True
    return abs(evaluate(x, {atom.name: builtins.min(atom.hi, 2**24) for atom in symbols(x)})) >= 2**40


def max_magnitude(x: Size) -> int:
    return builtins.max(-low(x), high(x))


def _within(x: Size, limit: Size) -> bool:
    return never_negative(x) and never_negative(limit - 1 - x)


@_cached
def divides(divisor: int, x: Size) -> bool:
    """Whether `x` is a multiple of `divisor` for every value of its variables."""
    return all(scale % divisor == 0 for _, scale in terms(x))


# Arithmetic


def total(values: Iterable[Size]) -> Size:
    return _add(*values)


@_cached
def _add(*values: Size) -> Size:
    parts: Terms = {}
    for value in values:
        for factors, scale in terms(value):
            parts[factors] = parts.get(factors, 0) + scale
    return polynomial(parts)


def product(values: Iterable[Size]) -> Size:
    result: Size = 1
    for value in values:
        result = result * value
    return result


@_cached
def _multiply(a: Sym, b: Size) -> Size:
    if isinstance(b, int) and b and b.bit_length() < 64 and all(s.bit_length() < 960 for _, s in a.terms):
        return _sym(tuple([(factors, scale * b) for factors, scale in a.terms]))
    parts: Terms = {}
    for (left, m), (right, n) in itertools.product(terms(a), terms(b)):
        fresh = (atom for atom in right if (atom.lo, atom.hi) != (0, 1) or atom not in left)
        factors = tuple(sorted((*left, *fresh), key=lambda atom: atom.rank))
        parts[factors] = parts.get(factors, 0) + m * n
        if len(parts) > MAX_TERMS or len(factors) > 64 or abs(m * n).bit_length() > 1024:
            raise Unsupported("a size expression is too large")
    return polynomial(parts)


@_cached
def _divide(x: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `x == q * divisor + r`, where `q` takes every term that divides evenly."""
    lead, lead_scale = next(iter(terms(divisor)))
    quotient: Size = 0
    while True:
        parts: Terms = {}
        for factors, scale in terms(x):
            rest = list(factors)
            for atom in lead:
                if atom not in rest:
                    break
                rest.remove(atom)
            else:
                if scale % lead_scale == 0 or not factors:
                    parts[tuple(rest)] = scale // lead_scale
        step = polynomial(parts)
        if step == 0:
            return quotient, x
        quotient = quotient + step
        x = x - step * divisor


def _common_factor(x: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """`(g, divisor / g, x // g, x % g)` for a factor `g` of `divisor` that splits `x` cleanly."""
    content = math.gcd(*(scale for _, scale in terms(divisor)))
    candidates: list[Size] = [s for s in by_index(x).values() if isinstance(s, Sym) and s.lo >= 0]
    candidates += sorted({math.gcd(content, s) for f, s in terms(x) if f}, reverse=True)
    for factor in candidates:
        if factor != 1 and factor != divisor:
            smaller, left = _divide(divisor, factor)
            upper, lower = _divide(x, factor)
            if left == 0 and _within(lower, factor):
                return factor, smaller, upper, lower
    return None


def _wide_start(x: Size, divisor: Size) -> Size | None:
    """The part of an index that the host should divide, since a shader's int32 may not hold it."""
    start = by_index(x).get((), 0)
    is_remainder = any(atom.op == "mod" for factors, _ in terms(start) for atom in factors)
    if not indices(x) or indices(divisor) or is_remainder or not is_wide(start) or is_wide(divisor):
        return None
    return start


@_cached
def floordiv(x: Size, divisor: Size) -> Size:
    """Python's `//`, except that a divisor of zero, which only empty tensors have, gives zero."""
    if divisor == 0 or (isinstance(x, int) and isinstance(divisor, int)):
        return 0 if divisor == 0 else x // divisor
    if high(divisor) < 0:
        return floordiv(-x, -divisor)
    if low(divisor) < 0:
        reach = max_magnitude(x)
        return _atom("floordiv", (x, divisor), -reach, reach)
    whole, x = _divide(x, divisor)
    if x == 0 or _within(x, divisor):
        return whole
    if x == -1 or _within(x + divisor, divisor):
        return whole - 1
    if split := _common_factor(x, divisor):
        return whole + floordiv(split[2], split[1])
    if (start := _wide_start(x, divisor)) is not None:
        return whole + floordiv(start, divisor) + floordiv(x - start + mod(start, divisor), divisor)
    offset = dict(terms(x)).get((), 0)
    inner = as_atom(x - offset)
    if inner and inner.op == "floordiv" and low(inner.args[1]) >= 0:
        return whole + floordiv(inner.args[0] + offset * inner.args[1], inner.args[1] * divisor)
    if inner and inner.op == "mod" and offset == 0 and low(inner.args[1]) >= 0:
        smaller, left = _divide(inner.args[1], divisor)
        if left == 0:
            return whole + mod(floordiv(inner.args[0], divisor), smaller)
    least = 0 if low(x) < 0 and never_negative(x) else low(x)
    ends = [n // builtins.max(d, 1) for n in (least, high(x)) for d in (low(divisor), high(divisor))]
    if low(divisor) == 0:
        ends.append(0)
    return whole + _atom("floordiv", (x, divisor), builtins.min(ends), builtins.max(ends))


@_cached
def mod(x: Size, divisor: Size) -> Size:
    """Python's `%`, except that a divisor of zero gives zero."""
    if divisor == 0 or (isinstance(x, int) and isinstance(divisor, int)):
        return 0 if divisor == 0 else x % divisor
    if low(divisor) < 0:
        return _atom("mod", (x, divisor), low(divisor) + 1, builtins.max(high(divisor) - 1, 0))
    x = _divide(x, divisor)[1]
    if x == 0 or _within(x, divisor):
        return x
    if split := _common_factor(x, divisor):
        factor, smaller, upper, lower = split
        return mod(upper, smaller) * factor + lower
    if (start := _wide_start(x, divisor)) is not None:
        return mod(x - start + mod(start, divisor), divisor)
    inner = as_atom(x)
    if inner and inner.op == "mod" and _divide(inner.args[1], divisor)[1] == 0:
        return mod(inner.args[0], divisor)
    return _atom("mod", (x, divisor), 0, builtins.max(high(divisor) - 1, 0))


def ceil_div(x: Size, divisor: Size) -> Size:
    return floordiv(x + divisor - 1, divisor)


@_cached
def recombine(x: Size) -> Size:
    """Rejoin `y // d * d + y % d` into `y`, which undoes an index that was taken apart."""
    atoms = {atom for factors, _ in terms(x) for atom in factors}
    for atom in sorted((a for a in atoms if a.op == "mod"), key=lambda a: a.rank):
        holding = {f: s for f, s in terms(x) if f.count(atom) == 1}
        scale = polynomial({tuple(a for a in f if a is not atom): s for f, s in holding.items()})
        value, divisor = atom.args
        quotient = floordiv(value, divisor)
        joined = x + scale * (value - quotient * divisor - of(atom))
        taken = {a for factors, _ in terms(quotient) for a in factors if a.op == "floordiv"}
        if taken and scale != 0 and not any(a in taken for f, _ in terms(joined) for a in f):
            return recombine(joined)
    return x


@_cached
def min(a: Size, b: Size) -> Size:
    if high(a) <= low(b) or never_negative(b - a):
        return a
    if high(b) <= low(a) or never_negative(a - b):
        return b
    return _extreme("min", builtins.min, a, b)


@_cached
def max(a: Size, b: Size) -> Size:
    if high(a) <= low(b) or never_negative(b - a):
        return b
    if high(b) <= low(a) or never_negative(a - b):
        return a
    return _extreme("max", builtins.max, a, b)


def _extreme(op: str, pick: Callable[[int, int], int], a: Size, b: Size) -> Size:
    for one, other in ((a, b), (b, a)):
        if (atom := as_atom(one)) and atom.op == op and other in atom.args:
            return one
    args = tuple(sorted((a, b), key=_digest))
    return _atom(op, args, pick(low(a), low(b)), pick(high(a), high(b)))


def clamp(x: Size, least: Size, most: Size) -> Size:
    return min(max(x, least), most)


def through_floats(formula: str, *args: Size) -> Size:
    """The whole number that a formula of `real` makes of sizes, which must not have indices."""
    if all(isinstance(arg, int) for arg in args):
        return real.evaluate(formula, list(map(int, args)))
    return _atom("real", args, *real.bounds(formula, [(low(arg), high(arg)) for arg in args]), formula)


# Conditions


@_cached
def _positive(x: Size) -> Size:
    if never_negative(x - 1):
        return 1
    if never_negative(-x):
        return 0
    # Dividing out the common factor makes the lanes of a vector share one condition.
    content = math.gcd(*(scale for factors, scale in terms(x) if factors))
    return _atom("positive", (ceil_div(x, content),), 0, 1)


def eq(a: Size, b: Size) -> Size:
    gap = a - b
    if isinstance(gap, int):
        return int(gap == 0)
    if gap.lo > 0 or gap.hi < 0:
        return 0
    return _atom("zero", (gap if gap.terms[0][1] > 0 else -gap,), 0, 1)


def where(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    if a == b:
        return a
    return _atom("where", (condition, a, b), builtins.min(low(a), low(b)), builtins.max(high(a), high(b)))


# Substitution

OPERATIONS: Mapping[str, Callable[..., Size]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": min,
    "max": max,
    "positive": _positive,
    "zero": lambda x: eq(x, 0),
    "where": where,
}


def substitute(x: Size, leaf: Callable[[Atom], Size], memo: dict[Atom, Size] | None = None) -> Size:
    """`x` with every symbol and index replaced by `leaf` of it, all at once."""
    if isinstance(x, int):
        return x
    known = {} if memo is None else memo
    constant = 0
    summands = []
    for factors, scale in x.terms:
        value: Size = scale
        for atom in factors:
            if atom not in known:
                if atom.op in OPERATIONS:
                    known[atom] = OPERATIONS[atom.op](*[substitute(a, leaf, known) for a in atom.args])
                elif atom.op == "real":
                    known[atom] = through_floats(atom.name, *[substitute(a, leaf, known) for a in atom.args])
                else:
                    known[atom] = leaf(atom)
            value = known[atom] if value == 1 else value * known[atom]
        if isinstance(value, int):
            constant += value
        else:
            summands.append(value)
    if not summands:
        return constant
    return _add(constant, *summands) if constant or len(summands) > 1 else summands[0]


@_cached
def typical(x: Size) -> int:
    """The value of `x` with every symbol at its hint."""
    return x if isinstance(x, int) else evaluate(x, {})


def evaluate(x: Size, values: Mapping[str, int]) -> int:
    """The value of `x`, with symbols that `values` lacks at their hints, and indices at zero."""
    return int(substitute(x, lambda atom: values.get(atom.name, atom.hint)))


@_cached
def as_linear(x: Size) -> tuple[Atom, int, int] | None:
    """The symbol, scale and offset, if `x` is `symbol * scale + offset`."""
    offset = dict(terms(x)).get((), 0)
    scale = next(iter(terms(x)))[1]
    atom = None if isinstance(x, int) else as_atom(floordiv(x - offset, scale))
    return (atom, scale, offset) if atom and atom.op == "symbol" else None
