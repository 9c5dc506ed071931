// Reads one shard of a matrix, in the layout that src/backend/wgpu/weights.rs describes.
// A lane owns four adjacent rows of a band. `band` counts from the shard's first.

#include "include/number.wgsl"

var<storage, read> weights: array<vec4u>;

const LANES = BAND_ROWS / 4u;
// A block is the BLOCK_COLS columns that are summed before their scale is applied.
const BLOCK_WORDS = BLOCK_COLS * WEIGHT_BITS / 32u;

fn block_start(band: u32, lane: u32, block: u32) -> u32 {
    return (band * params.blocks + block) * BLOCK_WORDS * LANES + lane;
}

// Columns `4 * quad..` of the lane's rows, counted from vector `start` and not yet scaled.
fn weight_columns(start: u32, quad: u32) -> mat4x4f {
    let at = start + quad * WEIGHT_BITS / 8u * LANES;
#if format == "F32"
    return mat4x4f(
    #for column in range(4)
        bitcast<vec4f>(weights[at + {{column}}u * LANES]),
    #endfor
    );
#elif format == "F16"
    let first = f16_pairs(weights[at]);
    let second = f16_pairs(weights[at + LANES]);
    return mat4x4f(first[0], first[1], second[0], second[1]);
#elif format == "Bf16"
    let first = weights[at];
    let second = weights[at + LANES];
    return mat4x4f(bf16_low(first), bf16_high(first), bf16_low(second), bf16_high(second));
#elif format == "Fp8"
    return e4m3_quads(weights[at]);
#else
    return e2m1_quads(weights[at], quad % 2u);
#endif
}

#if format in ["Fp8", "Mxfp4"]
var<storage, read> scales: array<u32>;
#endif

fn block_scales(band: u32, lane: u32, block: u32) -> vec4f {
    let index = band * params.blocks + block;
#if format == "Fp8"
    return e8m0(vec4u(scales[index / (FP8_BLOCK / BLOCK_COLS)])) * E4M3_UNIT;
#elif format == "Mxfp4"
    return e8m0(bytes_of(scales[index * LANES + lane])) * E2M1_UNIT;
#else
    return vec4f(1.0);
#endif
}
