// Widening the formats of `ops::number`. E4M3's NaN code reads as 480.

fn bytes_of(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu);
}

// Code 0 reads as zero, as its value would on a device that flushes subnormals.
fn e8m0(codes: vec4u) -> vec4f {
    return bitcast<vec4f>(codes << vec4u(23u));
}

fn bf16_low(words: vec4u) -> vec4f {
    return bitcast<vec4f>(words << vec4u(16u));
}

fn bf16_high(words: vec4u) -> vec4f {
    return bitcast<vec4f>(words & vec4u(0xffff0000u));
}

// The low halves, then the high halves.
fn f16_pairs(words: vec4u) -> mat2x4f {
    return transpose(mat4x2f(
        unpack2x16float(words.x), unpack2x16float(words.y),
        unpack2x16float(words.z), unpack2x16float(words.w),
    ));
}

// Widens the codes at the top of each word. Read as if it were normal, a subnormal code gives `n`
// where `2n - smallest_normal` is right, and that is the lower of the two for subnormals only.
fn minifloat(words: vec4u, exponent_bits: u32, mantissa_bits: u32) -> vec4f {
    let bias = (1u << (exponent_bits - 1u)) - 1u;
    let fields = ((1u << (exponent_bits + mantissa_bits)) - 1u) << (23u - mantissa_bits);
    let moved = (words >> vec4u(8u - exponent_bits)) & vec4u(fields);
    let normal = bitcast<vec4f>(moved + vec4u((127u - bias) << 23u));
    let magnitude = min(normal, 2.0 * normal - bitcast<f32>((128u - bias) << 23u));
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | (words & vec4u(0x80000000u)));
}

// The codes at the top of each word's low half, then of its high half, divided by E4M3_UNIT or
// E2M1_UNIT. Where f16 keeps its subnormals, moving a code's fields into an f16 is cheapest.
#for exponent_bits, mantissa_bits, fields, unit in [
    (4, 3, "0x3f803f80u", 256),
    (2, 1, "0x0e000e00u", 16384),
]
#set name = "e" ~ exponent_bits ~ "m" ~ mantissa_bits
const {{name | upper}}_UNIT = {{unit if F16_SUBNORMALS else 1}}.0;

fn {{name}}_pairs(words: vec4u) -> mat2x4f {
    #if F16_SUBNORMALS
    let fields = (words >> vec4u({{5 - exponent_bits}}u)) & vec4u({{fields}});
    return f16_pairs(fields | (words & vec4u(0x80008000u)));
    #else
    return mat2x4f(
        minifloat(words << vec4u(16u), {{exponent_bits}}u, {{mantissa_bits}}u),
        minifloat(words, {{exponent_bits}}u, {{mantissa_bits}}u),
    );
    #endif
}
#endfor

// Each word's four codes, in order.
fn e4m3_quads(words: vec4u) -> mat4x4f {
    let even = e4m3_pairs(words << vec4u(8u));
    let odd = e4m3_pairs(words);
    return mat4x4f(even[0], odd[0], even[1], odd[1]);
}

// The four codes in the low (`half` 0) or high (`half` 1) half of each word, in order.
fn e2m1_quads(words: vec4u, half: u32) -> mat4x4f {
    return mat4x4f(
#for shift in [12, 8, 4, 0]
        e2m1_pairs(words << vec4u({{shift}}u))[half],
#endfor
    );
}
