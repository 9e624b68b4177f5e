fn max_i32(a: i32, b: i32) -> i32 { return max(a, b); }

fn min_i32(a: i32, b: i32) -> i32 { return min(a, b); }

fn abs_i32(x: i32) -> i32 { return abs(x); }

// As in eager, a count that is negative or too large shifts everything out. WGSL would wrap it.
fn shl_i32(x: i32, count: i32) -> i32 { return select(0, x << u32(count), u32(count) < 32u); }

fn shr_i32(x: i32, count: i32) -> i32 { return x >> min(u32(count), 31u); }

// Rounds toward zero. Drivers disagree about negative operands, so it divides the magnitudes.
fn quotient_i32(a: i32, b: i32) -> i32 {
    let size = bitcast<i32>(quotient_u32(bitcast<u32>(abs(a)), bitcast<u32>(abs(b))));
    return select(size, -size, (a ^ b) < 0);
}

fn fmod_i32(a: i32, b: i32) -> i32 { return a - quotient_i32(a, b) * b; }

fn pow_i32(x: i32, y: i32) -> i32 {
    if (y < 0 && abs(x) != 1) { return 0; }
    var result = 1;
    var base = x;
    for (var left = bitcast<u32>(y); left != 0u; left >>= 1u) {
        result *= select(1, base, (left & 1u) != 0u);
        base *= base;
    }
    return result;
}

fn neg_u32(x: u32) -> u32 { return 0u - x; }

fn max_u32(a: u32, b: u32) -> u32 { return max(a, b); }

fn min_u32(a: u32, b: u32) -> u32 { return min(a, b); }

fn abs_u32(x: u32) -> u32 { return x; }

fn shl_u32(x: u32, count: u32) -> u32 { return select(0u, x << count, count < 32u); }

fn shr_u32(x: u32, count: u32) -> u32 { return select(0u, x >> count, count < 32u); }

fn quotient_u32(a: u32, b: u32) -> u32 { return a / max(b, 1u); }

fn fmod_u32(a: u32, b: u32) -> u32 { return a % max(b, 1u); }

fn add_bool(a: bool, b: bool) -> bool { return a | b; }

fn mul_bool(a: bool, b: bool) -> bool { return a & b; }

fn max_bool(a: bool, b: bool) -> bool { return a | b; }

fn min_bool(a: bool, b: bool) -> bool { return a & b; }

fn lt_bool(a: bool, b: bool) -> bool { return !a & b; }

fn le_bool(a: bool, b: bool) -> bool { return !a | b; }

// Four bits of a word, stored with an offset of 8.
fn nibble_i32(word: i32, shift: i32) -> i32 { return ((word >> u32(shift)) & 15) - 8; }

fn field_i32(word: i32, shift: i32, width: i32) -> i32 { return (word >> u32(shift)) & ((1 << u32(width)) - 1); }

// For Metal, naga declares a variable for each operand of the builtin, and twice for one that is used twice.
fn dot_bytes(a: u32, b: u32) -> i32 { return dot4I8Packed(a, b); }
