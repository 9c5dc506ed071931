// Scores every index key, stored as Stored, against a row's HEADS queries.
//
// A block keeps the rotated queries of up to BLOCK_ROWS adjacent rows in shared memory. Each warp
// streams keys from the pool straight into registers and meets all those queries with them. The
// grid is (sets of rows, slices), and a slice takes every so many spans of the keys.
#include "cache.cuh"
#include "tensor_core.cuh"

struct Params {
    Batch batch;
    ScoreTile tile;
    Rope rope;
    Pool keys;
    const bf16* queries;
    const float* weights;
    // A slice is worth rotating the queries again only for this many spans.
    u32 min_spans;
};

constexpr u32 WIDTH = Stored::WIDTH, STEPS = WIDTH / STEP;
constexpr u32 PADDED_HEADS = ceil_div(HEADS, 8) * 8, HEAD_BYTES = WIDTH * sizeof(bf16);
// Tiles of 16 keys in a warp's registers.
constexpr u32 TILES = WIDTH <= 128 ? 2 : 1;
constexpr u32 SPAN_KEYS = WARPS * TILES * 16;

DEVICE u8* staged_query(u32 row, u32 head) { return dynamic_shared + (row * PADDED_HEADS + head) * HEAD_BYTES; }
DEVICE float* staged_weights(u32 row) {
    return reinterpret_cast<float*>(staged_query(BLOCK_ROWS, 0)) + row * PADDED_HEADS;
}

// Puts a pair of lanes' eight values in the order in which FP4 keys expand.
DEVICE Four interleaved(const Four& mine) {
    const bool late = lane() % 2;
    const float a = __shfl_xor_sync(ALL_LANES, late ? mine[0] : mine[2], 1),
                b = __shfl_xor_sync(ALL_LANES, late ? mine[1] : mine[3], 1);
    return late ? Four{a, mine[2], b, mine[3]} : Four{mine[0], a, mine[1], b};
}

// Stages row `index` of the step as the block's row `row`. Padding heads are zeros.
DEVICE void stage_queries(const Params& p, u32 row, u32 index, u32 position) {
    UNROLL_BY(4)
    for (u32 i = 4 * threadIdx.x; i < PADDED_HEADS * WIDTH; i += 4 * THREADS) {
        const u32 head = i / WIDTH, col = i % WIDTH;
        Four values = unpack(head < HEADS ? load<uint2>(p.queries + u64(index) * HEADS * WIDTH + i) : uint2{});
        p.rope.apply(values, col, WIDTH, position);
        if constexpr (Stored::ROTATED) hadamard(values);
        if constexpr (Stored::ENCODING == ENCODED_FP4) values = interleaved(values);
        store(staged_query(row, head) + swizzled(head, col / 8) + col % 8 * sizeof(bf16), pack(values));
    }
    for (u32 head = threadIdx.x; head < PADDED_HEADS; head += THREADS)
        staged_weights(row)[head] = head < HEADS ? p.weights[u64(index) * HEADS + head] : 0.0f;
}

// A warp's keys. Index `[tile][step][half]` is of key `first + 16 * tile + 8 * half + quad`.
struct Keys {
    uint4 values[TILES][STEPS][2];
    u32 first;

    DEVICE u32 key(u32 tile, u32 half) const { return first + 16 * tile + 8 * half + quad(); }

    DEVICE void read(const Pool& pool, u32 slot, u32 count) {
        UNROLL
        for (u32 i = 0; i < 2 * TILES; i++) {
            const u8* row = pool.row(slot, min(key(i / 2, i % 2), count - 1));
            UNROLL
            for (u32 step = 0; step < STEPS; step++)
                values[i / 2][step][i % 2] = decode<Stored>(row, step * STEP + 8 * member());
        }
    }

    DEVICE void score(u32 row, float* scores, u32 count) const {
        float totals[TILES][2] = {};
        UNROLL_BY(1)
        for (u32 head = 0; head < PADDED_HEADS; head += 8) {
            Four products[TILES] = {};
            UNROLL
            for (u32 step = 0; step < STEPS; step++) {
                const uint4 query =
                    load<uint4>(staged_query(row, head + quad()) + swizzled(quad(), 4 * step + member()));
                UNROLL
                for (u32 t = 0; t < TILES; t++) mma_step(products[t], values[t][step], query);
            }
            const float2 weights = load<float2>(staged_weights(row) + head + 2 * member());
            UNROLL
            for (u32 i = 0; i < 4 * TILES; i++) {
                float& total = totals[i / 4][i % 4 / 2];
                total = fmaf(i % 2 ? weights.y : weights.x, fmaxf(products[i / 4][i % 4], 0.0f), total);
            }
        }
        UNROLL
        for (u32 i = 0; i < 2 * TILES; i++) {
            const float total = warp_reduce<4>(totals[i / 2][i % 2], Add()) * GAIN<Stored>;
            if (member() == 0 && key(i / 2, i % 2) < count) scores[key(i / 2, i % 2)] = total;
        }
    }
};

// Scores `rows` rows of one sequence, from row `index` of the step on.
DEVICE void score_run(const Params& p, u32 index, u32 rows, const Row& first) {
    const auto candidates = [&](u32 row) { return (first.position + row + 1) / p.tile.ratio; };
    const u32 most = candidates(rows - 1);
    const u32 slices = min(gridDim.y, ceil_div(most, p.min_spans * SPAN_KEYS));
    if (most <= p.tile.keep || blockIdx.y >= slices) return;
    __syncthreads();
    for (u32 row = 0; row < rows; row++) stage_queries(p, row, index + row, first.position + row);
    __syncthreads();
    Keys keys;
    for (keys.first = blockIdx.y * SPAN_KEYS + warp() * TILES * 16; keys.first < most;
         keys.first += slices * SPAN_KEYS) {
        keys.read(p.keys, first.slot, most);
        for (u32 row = 0; row < rows; row++) {
            if (candidates(row) > p.tile.keep) keys.score(row, p.tile.scores_of(index + row), candidates(row));
        }
    }
}

KERNEL(index_score, Params) {
    u32 index = p.tile.first_row + blockIdx.x * BLOCK_ROWS;
    const u32 end = min(index + BLOCK_ROWS, min(p.tile.end_row, p.batch.live()));
    while (index < end) {
        const Row first = p.batch.row(index);
        const u32 rows = min(first.after + 1, end - index);
        score_run(p, index, rows, first);
        index += rows;
    }
}
