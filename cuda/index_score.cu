// Scores every index key, stored as Stored, against a row's HEADS queries.
//
// A block keeps the rotated queries of up to BLOCK_ROWS adjacent rows in shared memory. Each warp
// streams keys from the pool straight into registers and multiplies them by all those queries. The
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
    // Each slice rotates the queries again, which pays only if it has at least this many spans of
    // keys.
    u32 min_spans;
};

constexpr u32 WIDTH = Stored::WIDTH, STEPS = WIDTH / STEP;
// Heads take the 16-row side of the instruction, and keys the 8-row side.
constexpr u32 HEAD_TILES = ceil_div(HEADS, 16), PADDED_HEADS = 16 * HEAD_TILES;
// A warp keeps this many groups of eight keys in registers.
constexpr u32 OCTETS = WIDTH <= 128 ? 4 : 2, WARP_KEYS = 8 * OCTETS, SPAN_KEYS = WARPS * WARP_KEYS;

// Columns `col ..+ 4` of heads `quad` and `quad + 8` of a tile, which are one instruction's operand.
DEVICE uint4* staged_queries(u32 row, u32 tile, u32 quad, u32 col) {
    return reinterpret_cast<uint4*>(dynamic_shared) + ((row * HEAD_TILES + tile) * 8 + quad) * (WIDTH / 4) +
           (col / 4 ^ quad % 2);
}
DEVICE float* staged_weights(u32 row) {
    return reinterpret_cast<float*>(staged_queries(BLOCK_ROWS, 0, 0, 0)) + row * PADDED_HEADS;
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
    constexpr u32 PIECES = PADDED_HEADS * WIDTH / 8, BATCH = lesser(ceil_div(PIECES, THREADS), 4);
    const auto head_of = [](u32 piece) { return piece / (2 * WIDTH) * 16 + piece / (WIDTH / 4) % 8; };
    for (u32 first = threadIdx.x; first < PIECES; first += BATCH * THREADS) {
        uint2 loaded[BATCH][2];
        UNROLL
        for (u32 i = 0; i < 2 * BATCH; i++) {
            const u32 piece = first + i / 2 * THREADS, head = head_of(piece) + 8 * (i % 2);
            const bf16* from = p.queries + (u64(index) * HEADS + head) * WIDTH + 4 * piece % WIDTH;
            loaded[i / 2][i % 2] = head < HEADS ? load<uint2>(from) : uint2{};
        }
        UNROLL
        for (u32 i = 0; i < BATCH && first + i * THREADS < PIECES; i++) {
            const u32 piece = first + i * THREADS, head = head_of(piece), col = 4 * piece % WIDTH;
            const auto rotation =
                p.rope.rotation<4>(4 * THREADS % WIDTH ? col : 4 * threadIdx.x % WIDTH, WIDTH, position);
            uint2 rotated[2];
            UNROLL
            for (u32 half = 0; half < 2; half++) {
                Four values = unpack(loaded[i][half]);
                rotation.apply(values);
                if constexpr (Stored::ROTATED) hadamard(values);
                if constexpr (Stored::ENCODING == ENCODED_FP4) values = interleaved(values);
                rotated[half] = pack(values);
            }
            *staged_queries(row, head / 16, head % 8, col) = {rotated[0].x, rotated[1].x, rotated[0].y, rotated[1].y};
        }
    }
}

DEVICE void stage_weights(const Params& p, u32 index, u32 rows) {
    UNROLL_BY(1)
    for (u32 i = threadIdx.x; i < rows * PADDED_HEADS; i += THREADS) {
        const u32 head = i % PADDED_HEADS;
        staged_weights(0)[i] = head < HEADS ? p.weights[u64(index + i / PADDED_HEADS) * HEADS + head] : 0.0f;
    }
}

// Adds up each of a lane's N values over the quads, and leaves value `quad * N / 8` in each.
template <u32 N> DEVICE float spread_sum(float (&values)[N]) {
    UNROLL
    for (u32 span = 16; span >= 4; span /= 2) {
        const u32 kept = N * span / 32;
        const bool upper = lane() & span;
        UNROLL
        for (u32 i = 0; i < greater(kept, 1); i++) {
            const float given = upper ? values[i] : values[i + kept];
            values[i] = (upper ? values[i + kept] : values[i]) + __shfl_xor_sync(ALL_LANES, given, span);
        }
    }
    return values[0];
}

// A warp's keys. Index `[octet][step]` is of key `first + 8 * octet + quad`.
struct Keys {
    uint4 values[OCTETS][STEPS];
    u32 first;

    DEVICE void read(const Pool& pool, u32 slot, u32 count) {
        UNROLL
        for (u32 octet = 0; octet < OCTETS; octet++) {
            const u8* row = pool.row(slot, min(first + 8 * octet + quad(), count - 1));
            UNROLL
            for (u32 step = 0; step < STEPS; step++)
                values[octet][step] = decode<Stored>(row, step * STEP + 8 * member());
        }
    }

    DEVICE void score(u32 row, float* scores, u32 count) const {
        float totals[2 * OCTETS] = {};
        UNROLL_BY(BLOCK_ROWS == 1 ? 2 : 1)
        for (u32 tile = 0; tile < HEAD_TILES; tile++) {
            Four products[OCTETS] = {};
            UNROLL
            for (u32 i = 0; i < 2 * STEPS; i++) {
                const uint4 query = *staged_queries(row, tile, quad(), i / 2 * STEP + 8 * member() + i % 2 * 4);
                UNROLL
                for (u32 octet = 0; octet < OCTETS; octet++) {
                    const uint4 key = values[octet][i / 2];
                    mma(products[octet], query.x, query.y, query.z, query.w, i % 2 ? key.z : key.x,
                        i % 2 ? key.w : key.y);
                }
            }
            UNROLL
            for (u32 half = 0; half < 2; half++) {
                const float weight = staged_weights(row)[16 * tile + 8 * half + quad()];
                UNROLL
                for (u32 i = 0; i < 2 * OCTETS; i++)
                    totals[i] = fmaf(weight, fmaxf(products[i / 2][2 * half + i % 2], 0.0f), totals[i]);
            }
        }
        const float total = spread_sum(totals) * GAIN<Stored>;
        const u32 mine = quad() * OCTETS / 4, key = first + mine / 2 * 8 + 2 * member() + mine % 2;
        if (quad() * OCTETS % 4 == 0 && key < count) scores[key] = total;
    }
};

// Scores `rows` rows of one sequence, from row `index` of the step on.
DEVICE void score_run(const Params& p, u32 index, u32 rows, const Row& first) {
    const auto candidates = [&](u32 row) { return (first.position + row + 1) / p.tile.ratio; };
    const u32 most = candidates(rows - 1);
    const u32 slices = min(gridDim.y, ceil_div(most, p.min_spans * SPAN_KEYS));
    if (most <= p.tile.keep || blockIdx.y >= slices) return;
    const u32 start = blockIdx.y * SPAN_KEYS + warp() * WARP_KEYS, stride = slices * SPAN_KEYS;
    // Each lane prefetches one key of a later iteration.
    const auto prefetch_keys = [&](u32 from) {
        if (lane() >= WARP_KEYS || from + lane() >= most) return;
        const u8* key = p.keys.row(first.slot, from + lane());
        UNROLL
        for (u32 at = 0; at < Stored::BYTES; at += 128) prefetch(key + at);
    };
    prefetch_keys(start);
    prefetch_keys(start + stride);
    p.rope.prefetch_angles(first.position);
    await_inputs();
    Keys keys;
    keys.first = start;
    // With one row, the first keys are loaded while the queries are staged. More rows leave no
    // registers for that.
    if (BLOCK_ROWS == 1) keys.read(p.keys, first.slot, most);
    __syncthreads();
    UNROLL_BY(1)
    for (u32 row = 0; row < rows; row++) stage_queries(p, row, index + row, first.position + row);
    stage_weights(p, index, rows);
    __syncthreads();
    if (BLOCK_ROWS > 1) keys.read(p.keys, first.slot, most);
    while (keys.first < most) {
        if (BLOCK_ROWS == 1) prefetch_keys(keys.first + 2 * stride);
        for (u32 row = 0; row < rows; row++) {
            if (candidates(row) > p.tile.keep) keys.score(row, p.tile.scores_of(index + row), candidates(row));
        }
        keys.first += stride;
        if (keys.first < most) keys.read(p.keys, first.slot, most);
    }
}

KERNEL(index_score) {
    u32 index = p.tile.first_row + blockIdx.x * BLOCK_ROWS;
    const u32 end = min(index + BLOCK_ROWS, min(p.tile.end_row, p.batch.live()));
    UNROLL_BY(1)
    while (index < end) {
        const Row first = p.batch.row(index);
        const u32 rows = min(first.after + 1, end - index);
        score_run(p, index, rows, first);
        index += rows;
        if (BLOCK_ROWS == 1) break;
    }
}
