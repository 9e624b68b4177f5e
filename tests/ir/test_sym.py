"""Shaders run without bounds checks on the word of `sym`, so its values and ranges face plain integers."""

import math
import operator
import random

import pytest

from etwgpu.ir import real, size_table, sym

BINARY = [
    (operator.add, operator.add),
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sym.floordiv, lambda a, b: a // b if b else 0),
    (sym.mod, lambda a, b: a % b if b else 0),
    (sym.min, min),
    (sym.max, max),
    (sym.eq, lambda a, b: int(a == b)),
    (lambda a, b: (a > b) * 1, lambda a, b: int(a > b)),
    (lambda a, b: (a <= b) * 1, lambda a, b: int(a <= b)),
    (lambda a, b: sym.where(a > 2, a, b), lambda a, b: a if a > 2 else b),
]


def leaves(rng, with_indices):
    """Symbols and indices, each with its values at some points. No divisor among them is ever zero."""
    points, found = range(12), []
    for name in "abc":
        lo = rng.choice([1, 1, 1, 2, 4])
        hi = lo + rng.choice([1, 3, 8, 100])
        found.append((sym.symbol(name, lo, hi), [rng.choice([lo, hi, rng.randint(lo, hi)]) for _ in points]))
    for name in "ijk" if with_indices else ():
        extent, ends = rng.choice([*found[:3], *((n, [n] * len(points)) for n in (2, 4, 6, 64))])
        found.append((sym.index(name, extent), [rng.choice([0, n - 1, rng.randrange(n)]) for n in ends]))
    lo = rng.choice([-20, -1])
    return [*found, (sym.symbol("z", lo, 9), [rng.randint(lo, 9) for _ in points])]


def expressions(seed, with_indices):
    """Random expressions with their true values, and the values of the leaves."""
    rng = random.Random(seed)
    given = leaves(rng, with_indices)
    pool = list(given)
    for _ in range(25):
        on_sizes, on_ints = rng.choice(BINARY)
        number = rng.choice([-3, -1, 1, 2, 3, 4, 4, 8, 12])
        (a, xs), (b, ys) = rng.choice(pool), rng.choice([rng.choice(pool), (number, [number] * 12)])
        # A divisor is zero only for an empty tensor, of which no index has a value.
        if on_sizes in (sym.floordiv, sym.mod) and 0 in ys:
            continue
        if max(map(abs, values := list(map(on_ints, xs, ys)))) < 10**6:
            pool.append((on_sizes(a, b), values))
    return pool, {sym.as_atom(leaf): values for leaf, values in given}


@pytest.mark.parametrize("batch", range(8))
def test_simplified_expressions_keep_their_values_and_stay_in_their_ranges(batch):
    for seed in range(60 * batch, 60 * (batch + 1)):
        pool, given = expressions(seed, with_indices=True)
        for size, values in pool:
            for point, value in enumerate(values):
                at = {atom: column[point] for atom, column in given.items()}
                assert sym.substitute(size, at.__getitem__) == value, (seed, size)
                assert sym.substitute(sym.recombine(size), at.__getitem__) == value, (seed, size)
                assert sym.low(size) <= value <= sym.high(size), (seed, size)
                assert value >= 0 or not sym.never_negative(size), (seed, size)
                assert value % 4 == 0 or not sym.divides(4, size), (seed, size)


def test_a_table_evaluates_and_rebuilds_what_was_put_in():
    for seed in range(100):
        pool, given = expressions(seed, with_indices=False)
        a, z = pool[0], pool[3]
        scaled = [math.floor(x * 0.7 + y) for x, y in zip(a[1], z[1])]
        pool.append((sym.through_floats("$0 0.7 mul $1 add floor", a[0], z[0]), scaled))
        table = size_table.SizeTable()
        rows = [table.add(size) for size, _ in pool]
        evaluate, rebuilt = size_table.evaluator(table.rows), size_table.rebuild(table.rows)
        for point in range(12):
            symbols = {atom.name: column[point] for atom, column in given.items()}
            found = evaluate(symbols)
            assert [found[row] for row in rows] == [values[point] for _, values in pool]
            assert [sym.evaluate(rebuilt[row], symbols) for row in rows] == [found[row] for row in rows]


def test_float_formulas_stay_in_their_bounds():
    rng = random.Random(0)

    def formula(depth):
        if depth == 0:
            return rng.choice(["$0", "$1", "0.7", "-2.0", "0.5", "3.0"])
        word = rng.choice(["neg", "abs", "sqrt", "floor", "round", *real.BINARY, *real.BINARY])
        operands = [formula(rng.randrange(depth)) for _ in range(1 if word in real.UNARY else 2)]
        return " ".join([*operands, word])

    for _ in range(3000):
        text = f"{formula(3)} {rng.choice(['floor', 'ceil', 'trunc', 'round', 'bits'])}"
        ranges = [sorted(rng.choices([-9, -1, 0, 1, 2, 30, 1000], k=2)) for _ in range(2)]
        least, most = real.bounds(text, ranges)
        for _ in range(8):
            args = [rng.choice([lo, hi, rng.randint(lo, hi)]) for lo, hi in ranges]
            assert least <= real.evaluate(text, args) <= most, (text, ranges, args)


def test_the_host_divides_the_part_of_an_index_that_int32_cannot_hold():
    n, i = sym.symbol("n", 1), sym.index("i", 5)
    index = sym.max(n * n - 7, 0) + i
    for value, at in ((3, 4), (47_000, 0), (47_000, 4), (2**20, 3)):
        leaves = {sym.as_atom(n): value, sym.as_atom(i): at}
        parts = [sym.substitute(part, leaves.__getitem__) for part in (index // n, index % n)]
        assert tuple(parts) == divmod(value * value - 7 + at, value)
    dividend = sym.as_atom(index % n).args[0]
    assert sym.substitute(dividend, leaves.__getitem__) < 2**21
