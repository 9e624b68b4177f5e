// e to the power high + low, which must lie in -88..89. The hardware's exp loses digits as its
// argument grows, so it only gets what is left after the multiples of ln 2.
fn exp_of_sum(high: f32, low: f32) -> f32 {
    let n = floor((high + low) * 1.44269504);
    return exp(settled(high - n * 0.693115234375) + low - n * 3.19461849e-5) * power_of_two(i32(n));
}

fn exp_f32(x: f32) -> f32 { return select(exp_of_sum(clamp(x, -88.0, 89.0), 0.0), x, isnan_f32(x)); }

fn exp2_f32(x: f32) -> f32 {
    let held = clamp(x, -127.0, 128.0);
    return select(exp2(held - floor(held)) * power_of_two(i32(floor(held))), x, isnan_f32(x));
}

fn expm1_f32(x: f32) -> f32 {
    let tail = 1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0 + x * (1.0 / 362880.0)));
    let near = x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x * tail))));
    return select(exp_f32(x) - 1.0, copysign_f32(near, x), lt_f32(abs(x), 0.6));
}

// ln((1 + s) / (1 - s)) - 2s, for |s| up to 0.18.
fn log_series(s: f32) -> f32 {
    let z = s * s;
    return s * z * (2.0 / 3.0 + z * (0.4 + z * (2.0 / 7.0 + z * (2.0 / 9.0 + z * (2.0 / 11.0)))));
}

// The logarithm of a finite x > 0 as 12 leading digits and a rest, about 30 digits in all.
fn log_parts(x: f32) -> vec2f {
    let subnormal = magnitude(x) < 0x00800000u;
    let word = select(i32(magnitude(x)), bitcast<i32>(f32(magnitude(x))), subnormal);
    let exponent = (word - 0x3f3504f3) >> 23u;
    let m = bitcast<f32>(word - (exponent << 23u));
    let n = f32(exponent - select(0, 149, subnormal));
    let inverse = 1.0 / (m + 1.0);
    let s = leading_digits((m - 1.0) * inverse);
    let m_high = bitcast<f32>(bitcast<u32>(m) & 0xffffe000u);
    let missed = (settled(settled(m - 1.0) - s * settled(m_high + 1.0)) - s * (m - m_high)) * inverse;
    let tail = 2.0 * missed + log_series(s + missed);
    let high = leading_digits(n * 0.693147181 + 2.0 * s + tail);
    return vec2f(high, settled(settled(n * 0.693115234375 - high) + 2.0 * s) + tail + n * 3.19461849e-5);
}

// The logarithm times high + low. Rounding only once keeps log10(1000) whole.
fn scaled_log(x: f32, high: f32, low: f32) -> f32 {
    let parts = log_parts(x);
    let value = parts.x * high + settled(parts.x * low + parts.y * (high + low));
    let positive = select(x, value, is_finite(x));
    return select(select(positive, not_a_number(), sign_is_set(x)), -infinity(), magnitude(x) == 0u);
}

fn log_f32(x: f32) -> f32 { return scaled_log(x, 1.0, 0.0); }

fn log2_f32(x: f32) -> f32 { return scaled_log(x, 1.4423828125, 3.12228389e-4); }

fn log10_f32(x: f32) -> f32 { return scaled_log(x, 0.4342041015625, 9.03803408e-5); }

fn log1p_f32(x: f32) -> f32 {
    let s = x / (2.0 + x);
    return select(log_f32(1.0 + x), x - (s * x - log_series(s)), lt_f32(abs(x - 0.06), 0.35));
}

// x to the power y, for finite x > 0 and |y| up to 2^32.
fn positive_power(x: f32, y: f32) -> f32 {
    if ((bitcast<u32>(x) & 0x7fffffu) == 0u && y == leading_digits(y)) {
        return exp2_f32(f32(biased_exponent(x) - 127) * y);
    }
    if (x == floor(x) && y == floor(y) && y > 0.0 && y < 16.0) {
        // Products of whole numbers are exact while they fit.
        let factors = vec4f(x, x * x, (x * x) * (x * x), ((x * x) * (x * x)) * ((x * x) * (x * x)));
        let used = select(vec4f(1.0), factors, (vec4u(u32(y)) & vec4u(1u, 2u, 4u, 8u)) != vec4u(0u));
        return used.x * used.y * used.z * used.w;
    }
    let parts = log_parts(x);
    let high = leading_digits(y) * parts.x;
    let low = settled((y - leading_digits(y)) * parts.x + y * parts.y);
    return select(exp_f32(high + low), exp_of_sum(high, low), abs(high + low - 0.5) < 88.4);
}

fn pow_f32(x: f32, y: f32) -> f32 {
    if (magnitude(y) == 0u || bitcast<u32>(x) == 0x3f800000u) { return 1.0; }
    if (unordered(x, y)) { return not_a_number(); }
    let held = clamp(y, -4294967296.0, 4294967296.0);
    let odd = held - 2.0 * floor(held * 0.5) == 1.0;
    var size = select(0.0, infinity(), is_finite(x) == (y < 0.0));
    if (is_finite(x) && magnitude(x) != 0u) {
        size = select(positive_power(abs(x), held), not_a_number(), sign_is_set(x) && held != floor(held));
    }
    return select(size, copysign_f32(size, x), odd);
}

fn sigmoid_f32(x: f32) -> f32 { return 1.0 / (1.0 + exp_f32(-x)); }

fn tanh_f32(x: f32) -> f32 {
    let z = x * x;
    let series = -0.333332843 + z * (0.133315017 + z * (-0.0537444254 + z * (0.0206537881 - z * 0.00572080166)));
    let far = 1.0 - 2.0 / (exp2(min(abs(x), 10.0) * 2.88539008) + 1.0);
    return select(select(copysign_f32(far, x), x * (1.0 + z * series), z < 0.39), not_a_number(), isnan_f32(x));
}

// exp(|x|) / 2, which is finite a little further than exp(|x|).
fn half_exp(x: f32) -> f32 {
    let far = abs(x) > 64.0;
    return exp_f32(abs(x) - select(0.0, 1.0, far)) * select(0.5, 1.35914091, far);
}

fn sinh_f32(x: f32) -> f32 {
    let z = x * x;
    let near = x + x * z * (1.0 / 6.0 + z * (1.0 / 120.0 + z * (1.0 / 5040.0 + z * (1.0 / 362880.0))));
    let e = half_exp(x);
    return select(copysign_f32(e - 0.25 / e, x), near, lt_f32(z, 1.0));
}

fn cosh_f32(x: f32) -> f32 {
    let e = half_exp(x);
    return e + 0.25 / e;
}

fn asinh_f32(x: f32) -> f32 {
    let a = abs(x);
    let near = log1p_f32(a + a * a / (1.0 + sqrt(1.0 + a * a)));
    return copysign_f32(select(log_f32(a) + 0.693147181, near, lt_f32(a, 4096.0)), x);
}

fn acosh_f32(x: f32) -> f32 {
    let t = x - 1.0;
    let near = log1p_f32(t + sqrt_f32(t * (x + 1.0)));
    return select(select(log_f32(x) + 0.693147181, near, lt_f32(x, 4096.0)), not_a_number(), lt_f32(x, 1.0));
}

fn atanh_f32(x: f32) -> f32 {
    let size = 0.5 * log1p_f32(2.0 * abs(x) / (1.0 - abs(x)));
    return select(not_a_number(), copysign_f32(size, x), le_f32(abs(x), 1.0));
}
