// A complex number is a vec2f. This one takes its parts from the real parts of a and b.
fn complex_c64(a: vec2f, b: vec2f) -> vec2f { return vec2f(a.x, b.x); }

fn imag_c64(z: vec2f) -> vec2f { return vec2f(z.y, 0.0); }

fn mul_c64(a: vec2f, b: vec2f) -> vec2f { return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }

fn div_c64(a: vec2f, b: vec2f) -> vec2f {
    // Dividing by the larger part first keeps the squares in range.
    let size = max(abs(b.x), abs(b.y));
    let unit = b / size;
    return select(mul_c64(a / size, vec2f(unit.x, -unit.y)) / dot(unit, unit), a / size, size == 0.0);
}

fn eq_c64(a: vec2f, b: vec2f) -> bool { return eq_f32(a.x, b.x) & eq_f32(a.y, b.y); }

fn isnan_c64(z: vec2f) -> bool { return unordered(z.x, z.y); }
