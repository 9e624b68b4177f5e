// An int64 is a vec2u: the low word, then the high one.
fn negative_i64(x: vec2u) -> bool { return x.y >= 0x80000000u; }

fn add_i64(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }

fn sub_i64(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }

fn neg_i64(x: vec2u) -> vec2u { return sub_i64(vec2u(), x); }

fn abs_i64(x: vec2u) -> vec2u { return select(x, neg_i64(x), negative_i64(x)); }

// All 64 bits of a product.
fn wide_product(a: u32, b: u32) -> vec2u {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return vec2u(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

fn mul_i64(a: vec2u, b: vec2u) -> vec2u { return wide_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x); }

fn eq_i64(a: vec2u, b: vec2u) -> bool { return all(a == b); }

fn lt_i64(a: vec2u, b: vec2u) -> bool {
    return select((bitcast<i32>(a.y) < bitcast<i32>(b.y)), (a.x < b.x), a.y == b.y);
}

fn le_i64(a: vec2u, b: vec2u) -> bool { return !lt_i64(b, a); }

fn max_i64(a: vec2u, b: vec2u) -> vec2u { return select(a, b, lt_i64(a, b)); }

fn min_i64(a: vec2u, b: vec2u) -> vec2u { return select(a, b, lt_i64(b, a)); }

// A count that is negative or too large shifts everything out.
fn shift_count(count: vec2u) -> u32 { return select(64u, min(count.x, 64u), count.y == 0u); }

fn shl_i64(x: vec2u, count: vec2u) -> vec2u {
    let n = shift_count(count);
    return vec2u(shl_u32(x.x, n), shl_u32(x.y, n) | shr_u32(x.x, 32u - n) | shl_u32(x.x, n - 32u));
}

fn shift_in_zeros(x: vec2u, n: u32) -> vec2u {
    return vec2u(shr_u32(x.x, n) | shl_u32(x.y, 32u - n) | shr_u32(x.y, n - 32u), shr_u32(x.y, n));
}

fn shr_i64(x: vec2u, count: vec2u) -> vec2u {
    let flip = vec2u(0u - (x.y >> 31u));
    return shift_in_zeros(x ^ flip, shift_count(count)) ^ flip;
}

fn leading_zeros(x: vec2u) -> u32 { return select(countLeadingZeros(x.y), 32u + countLeadingZeros(x.x), x.y == 0u); }

// Rounds toward zero.
fn quotient_i64(a: vec2u, b: vec2u) -> vec2u {
    var rest = abs_i64(a);
    let divisor = abs_i64(b);
    var size = vec2u(quotient_u32(rest.x, divisor.x), 0u);
    if ((rest.y | divisor.y) != 0u) {
        size = vec2u();
        for (var n = i32(leading_zeros(divisor)) - i32(leading_zeros(rest)); n >= 0; n--) {
            let part = shl_i64(divisor, vec2u(u32(n), 0u));
            let fits = select(part.y < rest.y, part.x <= rest.x, part.y == rest.y);
            rest = select(rest, sub_i64(rest, part), fits);
            size = add_i64(size, size) | vec2u(u32(fits), 0u);
        }
    }
    return select(size, neg_i64(size), negative_i64(a ^ b));
}

fn fmod_i64(a: vec2u, b: vec2u) -> vec2u { return sub_i64(a, mul_i64(quotient_i64(a, b), b)); }

fn pow_i64(x: vec2u, y: vec2u) -> vec2u {
    var result = vec2u(1u, 0u);
    if (negative_i64(y) && !eq_i64(abs_i64(x), result)) { return vec2u(); }
    var base = x;
    for (var left = y; (left.x | left.y) != 0u; left = shift_in_zeros(left, 1u)) {
        result = select(result, mul_i64(result, base), (left.x & 1u) != 0u);
        base = mul_i64(base, base);
    }
    return result;
}

// SplitMix64's output function: evenly spaced arguments give independent random words.
fn scramble_i64(x: vec2u) -> vec2u {
    let once = mul_i64(x ^ shift_in_zeros(x, 30u), vec2u(0x1ce4e5b9u, 0xbf58476du));
    let twice = mul_i64(once ^ shift_in_zeros(once, 27u), vec2u(0x133111ebu, 0x94d049bbu));
    return twice ^ shift_in_zeros(twice, 31u);
}
