// Weights as src/backend/cuda/weights.rs packs them; that file describes the layout.
#pragma once
#include "tensor_core.cuh"

enum Packing : u32 { PACKED_BF16, PACKED_FP8, PACKED_FP4 };

constexpr u32 TILE_ROWS = 16;
constexpr u32 SLAB_COLS = 2 * STEP;
constexpr u32 FP8_BLOCK = 128;
// One 16-byte load by each lane of a warp.
constexpr u32 LINE_BYTES = 512;

__device__ constexpr u32 slab_bytes(u32 packing) {
    return packing == PACKED_BF16 ? 4 * LINE_BYTES : packing == PACKED_FP8 ? 2 * LINE_BYTES : LINE_BYTES + 32;
}

// Sixteen rows of a matrix.
struct Tile {
    const u8* slabs;
    // FP8 only.
    const u8* scales;
};

struct Weights {
    const u8* data;
    u64 matrix_bytes;
    u32 packing, rows, cols;

    DEVICE Tile tile(u32 matrix, u32 index) const {
        const u8* start = data + matrix * matrix_bytes;
        const u32 tile_bytes = cols / STEP * (slab_bytes(packing) / 2);
        const u32 scale_row = index * TILE_ROWS / FP8_BLOCK;
        return {start + u64(index) * tile_bytes, start + u64(rows) * cols + scale_row * (cols / FP8_BLOCK)};
    }
};

// Expands this lane's part of one step of a slab: rows `2 * quad` and `2 * quad + 1`.
template <u32 PACKING> DEVICE void expand_step(uint4 (&rows)[2], const u8* slab, u32 step, u32 fp8_scale) {
    const u8* mine = slab + lane() * 16;
    if constexpr (PACKING == PACKED_BF16) {
        UNROLL
        for (u32 half = 0; half < 2; half++) rows[half] = load<uint4>(mine + (2 * step + half) * LINE_BYTES);
    } else if constexpr (PACKING == PACKED_FP8) {
        const uint4 codes = load<uint4>(mine + step * LINE_BYTES);
        rows[0] = expand_fp8(codes.x, codes.y, fp8_factor(fp8_scale));
        rows[1] = expand_fp8(codes.z, codes.w, fp8_factor(fp8_scale));
    } else {
        const uint2 codes = load<uint2>(slab + step * (LINE_BYTES / 2) + lane() * 8);
        const u32 scales = load<u32>(slab + LINE_BYTES + quad() * 4) >> 16 * step;
        rows[0] = expand_fp4(codes.x, fp4_factor(scales & 0xff));
        rows[1] = expand_fp4(codes.y, fp4_factor(scales >> 8 & 0xff));
    }
}
