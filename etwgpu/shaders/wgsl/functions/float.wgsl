// The only way to write infinity or NaN. WGSL rejects them in constant expressions, and fast-math folds
// away whatever it knows to use one.
fn bits(word: u32) -> f32 { return bitcast<f32>(word * unit); }

fn infinity() -> f32 { return bits(0x7f800000u); }

fn not_a_number() -> f32 { return bits(0x7fc00000u); }

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn sign_is_set(x: f32) -> bool { return bitcast<i32>(x) < 0; }

fn is_finite(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }

// Neither zero, subnormal, infinite nor NaN.
fn is_normal(x: f32) -> bool { return magnitude(x) - 0x00800000u < 0x7f000000u; }

fn biased_exponent(x: f32) -> i32 { return i32(magnitude(x) >> 23u); }

// The 24 digits of a normal number.
fn significand(x: f32) -> i32 { return (bitcast<i32>(x) & 0x7fffff) | 0x800000; }

// Zero at -127 and infinity at 128.
fn power_of_two(n: i32) -> f32 { return bitcast<f32>((n + 127) << 23u); }

// The first 12 digits. The product of two such numbers is exact.
fn leading_digits(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }

// x, through an integer operation. Drivers regroup sums and products, but not across this.
fn settled(x: f32) -> f32 { return bitcast<f32>(min(bitcast<u32>(x), 0xfffffffeu)); }

// A driver may assume that there is no NaN, so only a test of the bits is certain.
fn isnan_f32(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }

fn unordered(a: f32, b: f32) -> bool { return isnan_f32(a) | isnan_f32(b); }

fn lt_f32(a: f32, b: f32) -> bool { return (a < b) & !unordered(a, b); }

fn le_f32(a: f32, b: f32) -> bool { return (a <= b) & !unordered(a, b); }

fn eq_f32(a: f32, b: f32) -> bool { return (a == b) & !unordered(a, b); }

fn max_f32(a: f32, b: f32) -> f32 { return select(max(a, b), not_a_number(), unordered(a, b)); }

fn min_f32(a: f32, b: f32) -> f32 { return select(min(a, b), not_a_number(), unordered(a, b)); }

fn abs_f32(x: f32) -> f32 { return bitcast<f32>(magnitude(x)); }

fn copysign_f32(x: f32, like: f32) -> f32 {
    return bitcast<f32>(magnitude(x) | (bitcast<u32>(like) & 0x80000000u));
}

fn floor_f32(x: f32) -> f32 { return floor(x); }

fn ceil_f32(x: f32) -> f32 { return ceil(x); }

fn trunc_f32(x: f32) -> f32 { return trunc(x); }

fn round_f32(x: f32) -> f32 { return round(x); }

// Correctly rounded. A GPU's own division is off by up to 2.5 ulp, so that 21 / 7 may truncate to 2.
fn quotient_f32(a: f32, b: f32) -> f32 {
    let top = significand(a);
    let bottom = significand(b);
    let smaller = i32(top < bottom);
    let inverse = 1.0 / f32(bottom);
    let guess = i32(f32(top << u32(smaller)) * inverse * 8388608.0);
    // Both terms overflow, but their difference is small, and so it is exact.
    let error = (top << u32(23 + smaller)) - guess * bottom;
    let steps = i32(round(f32(error) * inverse));
    let rest = 2 * (error - steps * bottom);
    let digits = guess + steps + i32(rest > bottom) - i32(rest < -bottom);
    let exponent = biased_exponent(a) - biased_exponent(b) + 126 - smaller;
    let size = min(bitcast<u32>((min(exponent, 254) << 23u) + digits), 0x7f800000u);
    let exact = size | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u);
    return select(a / b, bitcast<f32>(exact), is_normal(a) & is_normal(b) & (exponent >= 0));
}

// Correctly rounded, so that the root of a square is whole.
fn sqrt_f32(x: f32) -> f32 {
    let guess = sqrt(abs(x));
    let digits = significand(guess);
    let shift = biased_exponent(x) - 2 * biased_exponent(guess) + 150;
    let error = (significand(x) << u32(shift)) - digits * digits;
    let steps = i32(round(f32(error) / f32(2 * digits)));
    let near = digits + steps;
    let rest = error - steps * (digits + near);
    let root = bitcast<f32>(bitcast<i32>(guess) + steps + i32(rest > near) - i32(rest <= -near));
    return select(select(x, root, is_normal(x)), not_a_number(), x < 0.0);
}

fn rsqrt_f32(x: f32) -> f32 {
    let root = select(inverseSqrt(x), not_a_number(), (x < 0.0) | isnan_f32(x));
    // Fast-math refines an estimate, which gives NaN at both ends.
    let vanishing = select(root, 0.0, bitcast<u32>(x) == 0x7f800000u);
    return select(vanishing, copysign_f32(infinity(), x), magnitude(x) == 0u);
}

fn hypot_f32(a: f32, b: f32) -> f32 {
    // Scaling by a power of two is exact, and keeps the squares in range.
    let exponent = clamp(max(biased_exponent(a), biased_exponent(b)) - 127, -126, 126);
    let scaled = vec2f(a, b) * power_of_two(-exponent);
    let size = sqrt_f32(scaled.x * scaled.x + scaled.y * scaled.y) * power_of_two(exponent);
    return select(size, infinity(), (magnitude(a) == 0x7f800000u) | (magnitude(b) == 0x7f800000u));
}

// Exact: long division of the digits, eight bits a step.
fn fmod_f32(a: f32, b: f32) -> f32 {
    if (!is_finite(a) || isnan_f32(b) || biased_exponent(b) == 0) { return not_a_number(); }
    if (magnitude(a) < magnitude(b)) { return a; }
    let bottom = u32(significand(b));
    var rest = u32(significand(a)) % bottom;
    for (var left = biased_exponent(a) - biased_exponent(b); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % bottom;
    }
    return copysign_f32(f32(rest) * 0x1p-23f * power_of_two(biased_exponent(b) - 127), a);
}

// A clamp whose result becomes an integer, so that a NaN need not survive it.
fn saturate_f32(x: f32, low: f32, high: f32) -> f32 { return min(max(x, low), high); }

// The value as rounded here. A compiler may otherwise fuse or reorder the arithmetic on its two sides.
// A product with `unit` would not hide a zero, and two exclusive ors would cancel.
fn settled_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) + (unit - 1u)); }
