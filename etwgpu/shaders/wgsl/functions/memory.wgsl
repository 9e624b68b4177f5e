// An `unpack` reads the low bits of a word and ignores the others. A `pack` leaves them zero.
fn unpack_bool(word: u32) -> bool { return (word & 0xffu) != 0u; }

fn unpack_u8(word: u32) -> i32 { return i32(word & 0xffu); }

fn unpack_i8(word: u32) -> i32 { return bitcast<i32>(word << 24u) >> 24u; }

fn unpack_u16(word: u32) -> i32 { return i32(word & 0xffffu); }

fn unpack_i16(word: u32) -> i32 { return bitcast<i32>(word << 16u) >> 16u; }

fn unpack_f16(word: u32) -> f32 { return unpack2x16float(word).x; }

fn unpack_bf16(word: u32) -> f32 { return bitcast<f32>(word << 16u); }

fn pack_bool(x: bool) -> u32 { return u32(x); }

fn pack_u8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }

fn pack_i8(x: i32) -> u32 { return pack_u8(x); }

fn pack_u16(x: i32) -> u32 { return bitcast<u32>(x) & 0xffffu; }

fn pack_i16(x: i32) -> u32 { return pack_u16(x); }

// What WGSL's own packing makes of an infinity, or of any value beyond float16, is undefined.
fn pack_f16(x: f32) -> u32 {
    let beyond = select(0x7c00u, 0x7e00u, isnan_f32(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
    return select(beyond, pack2x16float(vec2f(x, 0.0)), magnitude(x) < 0x477ff000u);
}

// The same for four values, which are nearly always in range.
fn pack_four_f16(v: vec4f) -> vec2u {
    let most = max(max(magnitude(v.x), magnitude(v.y)), max(magnitude(v.z), magnitude(v.w)));
    if (most < 0x477ff000u) {
        return vec2u(pack2x16float(v.xy), pack2x16float(v.zw));
    }
    return vec2u(pack_f16(v.x) | (pack_f16(v.y) << 16u), pack_f16(v.z) | (pack_f16(v.w) << 16u));
}

fn pack_bf16(x: f32) -> u32 { return bitcast<u32>(x) >> 16u; }

// Python's `//` and `%`. Drivers disagree about WGSL's own on negative numbers.
fn index_div(a: i32, b: i32) -> i32 {
    let n = select(a, -a, b < 0);
    let sign = n >> 31u;
    return select(i32(u32(n ^ sign) / u32(abs(b))) ^ sign, 0, b == 0);
}

fn index_mod(a: i32, b: i32) -> i32 { return select(a - index_div(a, b) * b, 0, b == 0); }

// `position` if it lies in `0..size`. Otherwise 0, and the first such fault of a call is recorded.
fn index_checked(position: vec2u, size: i32, wrap: bool, fault: u32) -> i32 {
    let low = bitcast<i32>(position.x);
    let at = select(low, low + size, wrap && low < 0);
    if (bitcast<i32>(position.y) == (low >> 31u) && at >= 0 && at < size) {
        return at;
    }
    if (atomicAdd(&status[3], 1u) == 0u) {
        atomicStore(&status[0], fault);
        atomicStore(&status[1], position.x);
        atomicStore(&status[2], position.y);
    }
    return 0;
}

// The hardware's maximum, for where a NaN shows in the result anyway.
fn fmax_f32(a: f32, b: f32) -> f32 { return max(a, b); }
