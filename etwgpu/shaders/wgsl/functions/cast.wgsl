fn cast_bool_i32(x: bool) -> i32 { return i32(x); }

fn cast_bool_u32(x: bool) -> u32 { return u32(x); }

fn cast_bool_i64(x: bool) -> vec2u { return vec2u(u32(x), 0u); }

fn cast_bool_f32(x: bool) -> f32 { return f32(x); }

fn cast_bool_c64(x: bool) -> vec2f { return vec2f(f32(x), 0.0); }

fn cast_i32_bool(x: i32) -> bool { return x != 0; }

fn cast_i32_u32(x: i32) -> u32 { return bitcast<u32>(x); }

fn cast_i32_i64(x: i32) -> vec2u { return bitcast<vec2u>(vec2i(x, x >> 31u)); }

fn cast_i32_f32(x: i32) -> f32 { return f32(x); }

fn cast_i32_c64(x: i32) -> vec2f { return vec2f(f32(x), 0.0); }

fn cast_u32_bool(x: u32) -> bool { return x != 0u; }

fn cast_u32_i32(x: u32) -> i32 { return bitcast<i32>(x); }

fn cast_u32_i64(x: u32) -> vec2u { return vec2u(x, 0u); }

fn cast_u32_f32(x: u32) -> f32 { return f32(x); }

fn cast_u32_c64(x: u32) -> vec2f { return vec2f(f32(x), 0.0); }

fn cast_i64_bool(x: vec2u) -> bool { return (x.x | x.y) != 0u; }

fn cast_i64_i32(x: vec2u) -> i32 { return bitcast<i32>(x.x); }

fn cast_i64_u32(x: vec2u) -> u32 { return x.x; }

// Rounds once: the bits that do not fit into 31 only decide a tie.
fn cast_i64_f32(x: vec2u) -> f32 {
    let size = abs_i64(x);
    let excess = 33u - min(leading_zeros(size), 33u);
    let kept = shift_in_zeros(size, excess);
    let inexact = !eq_i64(shl_i64(kept, vec2u(excess, 0u)), size);
    let value = f32(i32(kept.x | u32(inexact))) * power_of_two(i32(excess));
    return bitcast<f32>(bitcast<u32>(value) | (x.y & 0x80000000u));
}

fn cast_i64_c64(x: vec2u) -> vec2f { return vec2f(cast_i64_f32(x), 0.0); }

fn cast_f32_bool(x: f32) -> bool { return magnitude(x) != 0u; }

// NaN and what does not fit become the least integer, as in eager on x86.
fn cast_f32_i32(x: f32) -> i32 { return select(i32(-2147483648), i32(x), magnitude(x) < 0x4f000000u); }

fn cast_f32_u32(x: f32) -> u32 { return cast_f32_i64(x).x; }

fn cast_f32_i64(x: f32) -> vec2u {
    let top = vec2u(0u, u32(significand(x)) << 8u);
    let size = shift_in_zeros(top, u32(190 - biased_exponent(x)));
    return select(vec2u(0u, 0x80000000u), select(size, neg_i64(size), sign_is_set(x)), magnitude(x) < 0x5f000000u);
}

fn cast_f32_c64(x: f32) -> vec2f { return vec2f(x, 0.0); }

fn cast_c64_bool(z: vec2f) -> bool { return cast_f32_bool(z.x) | cast_f32_bool(z.y); }

fn cast_c64_i32(z: vec2f) -> i32 { return cast_f32_i32(z.x); }

fn cast_c64_u32(z: vec2f) -> u32 { return cast_f32_u32(z.x); }

fn cast_c64_i64(z: vec2f) -> vec2u { return cast_f32_i64(z.x); }

fn cast_c64_f32(z: vec2f) -> f32 { return z.x; }

// WGSL's own conversions to f16 may round either way, and leave overflow undefined.
fn round_f16(x: f32) -> f32 {
    let word = magnitude(x);
    let normal = (word + 0xfffu + ((word >> 13u) & 1u)) & 0xffffe000u;
    let subnormal = bitcast<u32>(round(abs(x) * 0x1p24f) * 0x1p-24f);
    let finite = select(normal, subnormal, word < 0x38800000u);
    let beyond = select(0x7f800000u, 0x7fc00000u, word > 0x7f800000u);
    return bitcast<f32>(select(beyond, finite, word < 0x477ff000u) | (bitcast<u32>(x) & 0x80000000u));
}

fn round_bf16(x: f32) -> f32 {
    let word = bitcast<u32>(x);
    return bitcast<f32>(select((word + 0x7fffu + ((word >> 16u) & 1u)) & 0xffff0000u, 0x7fc00000u, isnan_f32(x)));
}

fn round_i8(x: i32) -> i32 { return (x << 24u) >> 24u; }

fn round_u8(x: i32) -> i32 { return x & 0xff; }

fn round_i16(x: i32) -> i32 { return (x << 16u) >> 16u; }

fn round_u16(x: i32) -> i32 { return x & 0xffff; }
