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

    DEVICE u32 fp8_scale(u32 slab) const { return __ldg(scales + slab / (FP8_BLOCK / SLAB_COLS)); }
};

struct Weights {
    const u8* data;
    u64 matrix_bytes;
    u32 packing, rows, cols;

    DEVICE u32 tile_bytes() const { return cols / STEP * (slab_bytes(packing) / 2); }
    DEVICE Tile tile(u32 matrix, u32 index) const {
        const u8* start = data + matrix * matrix_bytes;
        const u32 scale_row = index * TILE_ROWS / FP8_BLOCK;
        return {start + u64(index) * tile_bytes(), start + u64(rows) * cols + scale_row * (cols / FP8_BLOCK)};
    }
};

// One lane's share of a slab of one tile, as it is stored.
template <u32 PACKING> struct Codes {
    static constexpr u32 LINES = slab_bytes(PACKING) / LINE_BYTES;
    uint4 lines[LINES];
    // FP8 has one scale, and FP4 a byte for each step and row.
    u32 scales;

    __device__ static constexpr u32 step_of(u32 line) { return 2 * line / LINES; }

    // Rows `2 * quad` and `2 * quad + 1`, for one step.
    DEVICE void expand(uint4 (&rows)[2], u32 step) const {
        if constexpr (PACKING == PACKED_BF16) {
            rows[0] = lines[2 * step], rows[1] = lines[2 * step + 1];
        } else if constexpr (PACKING == PACKED_FP8) {
            rows[0] = expand_fp8(lines[step].x, lines[step].y, fp8_factor(scales));
            rows[1] = expand_fp8(lines[step].z, lines[step].w, fp8_factor(scales));
        } else {
            rows[0] = expand_fp4(step ? lines[0].z : lines[0].x, doubled(fp4_factors(scales, 0), step));
            rows[1] = expand_fp4(step ? lines[0].w : lines[0].y, doubled(fp4_factors(scales, 1), step));
        }
    }
};
