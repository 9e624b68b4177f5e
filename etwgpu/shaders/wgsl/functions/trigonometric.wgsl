// |x| as a rest in -pi/4..pi/4 and a count of quarter turns, modulo 4. The hardware's sine is only
// good near zero, so this multiplies by just the digits of 2/pi that matter at this exponent.
fn quarter_turns(x: f32) -> vec2f {
    let start = u32(max(biased_exponent(x) - 120, 0));
    // A table with a variable index would leave the registers, and take long to compile.
    var digits = vec4u(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
    digits = select(digits, vec4u(digits.yzw, 0xf534ddc0u), start >= 32u);
    digits = select(digits, vec4u(digits.yzw, 0xdb629599u), start >= 64u);
    digits = select(digits, vec4u(digits.yzw, 0x3c439041u), start >= 96u);
    digits = select(digits, vec4u(digits.yzw, 0xfe5163abu), start >= 128u);
    let window = (digits.xyz << vec3u(start & 31u)) | ((digits.yzw >> vec3u(1u)) >> vec3u(31u - (start & 31u)));
    let m = u32(significand(x));
    let turns = add_i64(wide_product(m, window.y), vec2u(wide_product(m, window.z).y, m * window.x));
    let count = (turns.y + 0x20000000u) >> 30u;
    let rest = cast_i64_f32(vec2u(turns.x, turns.y - (count << 30u))) * (1.57079632679 * 0x1p-62);
    let reduced = select(vec2f(rest, f32(count)), vec2f(abs(x), 0.0), abs(x) < 0.785398);
    return select(vec2f(not_a_number(), 0.0), reduced, is_finite(x));
}

// The sine of r plus a count of quarter turns.
fn turned_sine(r: f32, count: u32) -> f32 {
    let z = r * r;
    let sine = r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z * (1.0 / 362880.0))));
    let tail = 1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40320.0 - z * (1.0 / 3628800.0)));
    let value = select(sine, 1.0 + z * (-0.5 + z * tail), (count & 1u) != 0u);
    return bitcast<f32>(bitcast<u32>(value) ^ ((count & 2u) << 30u));
}

fn sin_f32(x: f32) -> f32 {
    let turns = quarter_turns(x);
    return turned_sine(turns.x, u32(turns.y) + select(0u, 2u, sign_is_set(x)));
}

fn cos_f32(x: f32) -> f32 {
    let turns = quarter_turns(x);
    return turned_sine(turns.x, u32(turns.y) + 1u);
}

fn tan_f32(x: f32) -> f32 { return sin_f32(x) / cos_f32(x); }

fn atan2_f32(y: f32, x: f32) -> f32 {
    let steep = magnitude(y) > magnitude(x);
    let sides = select(vec2f(abs(y), abs(x)), vec2f(abs(x), abs(y)), steep);
    let t = select(quotient_f32(sides.x, sides.y), f32(sides.y != 0.0), sides.x == sides.y);
    let folded = t > 0.41421356;
    let r = select(t, (t - 1.0) / (t + 1.0), folded);
    let z = r * r;
    let series = -0.33332955 + z * (0.199779159 + z * (-0.138797315 + z * 0.080599005));
    let octant = r + r * z * series + select(0.0, 0.785398163, folded);
    let quadrant = select(octant, 1.57079633 - octant, steep);
    let angle = select(quadrant, 3.14159265 - quadrant, sign_is_set(x));
    return select(copysign_f32(angle, y), not_a_number(), unordered(x, y));
}

fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }

fn asin_f32(x: f32) -> f32 { return atan2_f32(x, sqrt_f32((1.0 - x) * (1.0 + x))); }

fn acos_f32(x: f32) -> f32 { return atan2_f32(sqrt_f32((1.0 - x) * (1.0 + x)), x); }
