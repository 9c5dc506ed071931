// Softmax attention of 16 queries over one list of keys, for both attention ops.
//
// Keys arrive in shared memory as they are stored, a chunk at a time, through two stages. Each warp
// takes up to 128 of the WIDTH columns: it expands them in registers, adds its share to the scores,
// and weighs the same columns of the values. So a stored row is read once for all 16.
//
// A `Problem` provides:
//   ROW_BYTES                       how much is staged for each key
//   KEPT_STEPS                      how many steps of the keys stay in registers, to serve as values
//   locate(key), offset(piece)      where piece `piece` of that is in global memory
//   key(row, col), value(row, col)  eight staged values, as bf16
//   load(queries)                   called by the whole block
#pragma once
#include "cache.cuh"
#include "tensor_core.cuh"

constexpr u32 CHUNK_OCTETS = CHUNK_KEYS / 8;
constexpr u32 STEPS = ceil_div(WIDTH, WARPS* STEP);
constexpr float LOG2_E = 1.4426950408889634f;
// Finite, so that a query with no visible key still has a defined softmax.
constexpr float LOWEST_SCORE = -1e30f;

static_assert(CHUNK_KEYS == 32, "a lane locates each key");

// The first of this lane's eight columns in a step.
DEVICE u32 col_of(u32 step) { return (warp() * STEPS + step) * STEP + 8 * member(); }
DEVICE bool has_step(u32 step) { return WIDTH == WARPS * STEPS * STEP || col_of(step) < WIDTH; }

DEVICE float exp2_fast(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// In these structs, index `half` is query `quad + 8 * half`.
struct Queries {
    uint4 values[STEPS][2];
    // Turns a product with a key into a score in base 2.
    float scale[2];
    // A query sees the keys below this.
    u32 visible[2];
};

// The softmax so far: `Σ 2^(score - top) · value`, and the sum of those weights.
struct Attended {
    Four weighted[STEPS][4];
    float top[2] = {LOWEST_SCORE, LOWEST_SCORE}, total[2];

    DEVICE Eight values(u32 step, u32 half, float factor) const {
        Eight result;
        UNROLL
        for (u32 i = 0; i < 8; i++) result[i] = weighted[step][i / 2][2 * half + i % 2] * factor;
        return result;
    }

    // Calls `visit(index, four)` for each of the COUNT fours.
    static constexpr u32 COUNT = STEPS * 4;
    template <class Visit> DEVICE void each(Visit visit) {
        UNROLL
        for (u32 i = 0; i < COUNT; i++) visit(i, weighted[i / 4][i % 4]);
    }
};

// How a long list of keys is cut into splits, which are attended to apart and merged in order.
// The cuts depend on its length alone. The blocks along `y` take one each, or if WALK, one takes all.
struct Splitting {
    float4* partials;
    u32* counters;
    u32 max_splits, min_chunks;

    DEVICE u32 splits(u32 keys) const { return min(max_splits, ceil_div(keys, min_chunks * CHUNK_KEYS)); }
};

// Replaces each lane's values with their sums over the warps. A barrier must separate two calls.
template <u32 N> DEVICE void sum_over_warps(Four (&values)[N]) {
    if constexpr (WARPS > 1) {
        float4* exchange = reinterpret_cast<float4*>(dynamic_shared + 2 * CHUNK_KEYS * STAGED_STRIDE);
        UNROLL
        for (u32 i = 0; i < N; i++) store_four(exchange + i * THREADS + threadIdx.x, values[i]);
        __syncthreads();
        UNROLL
        for (u32 i = 0; i < N; i++) {
            values[i] = load_four(exchange + i * THREADS + lane());
            UNROLL
            for (u32 other = 1; other < WARPS; other++)
                values[i].add(1.0f, load_four(exchange + i * THREADS + other * 32 + lane()));
        }
    }
}

// A chunk's rows are staged an odd number of 16-byte pieces apart, and each eight in bit-reversed
// order. The keys that neighbouring quads read are then 64, 32 or 16 bytes apart in the banks, which
// is what loads of 16, 8 and fewer bytes each need. The mapping is its own inverse.
DEVICE u32 staged_place(u32 key) { return key & ~5 | key << 2 & 4 | key >> 2 & 1; }
DEVICE u8* stage_of(u32 chunk) { return dynamic_shared + chunk % 2 * CHUNK_KEYS * STAGED_STRIDE; }
// This quad's key out of eight.
DEVICE const u8* staged_row(u32 chunk, u32 octet) {
    return stage_of(chunk) + (8 * octet + staged_place(quad())) * STAGED_STRIDE;
}

// Starts copying a chunk, given where the key for this lane's place is. Keys past the end become zeros.
template <class Problem> DEVICE void fetch_chunk(const Problem& problem, u32 chunk, const u8* located, u32 keys) {
    constexpr u32 PIECES = Problem::ROW_BYTES / 16;
    const u32 present = __ballot_sync(ALL_LANES, chunk * CHUNK_KEYS + staged_place(lane()) < keys);
    UNROLL_BY(2)
    for (u32 i = threadIdx.x; i < CHUNK_KEYS * PIECES; i += THREADS) {
        const u32 place = i / PIECES, piece = i % PIECES;
        const u8* from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(located), place));
        copy_or_zero_async(present >> place & 1, shared_address(stage_of(chunk)) + place * STAGED_STRIDE + piece * 16,
                           from + problem.offset(piece));
    }
    commit_copies();
}

// Turns a chunk's products into weights, and rescales what came before to the new top score.
DEVICE void soften(Attended& state, Four (&scores)[CHUNK_OCTETS], const Queries& queries, u32 chunk) {
    UNROLL
    for (u32 half = 0; half < 2; half++) {
        const auto score = [&](u32 i) -> float& { return scores[i / 2][2 * half + i % 2]; };
        float top = state.top[half];
        UNROLL
        for (u32 i = 0; i < 2 * CHUNK_OCTETS; i++) {
            const u32 key = chunk * CHUNK_KEYS + i / 2 * 8 + 2 * member() + i % 2;
            score(i) = key < queries.visible[half] ? score(i) * queries.scale[half] : -infinity();
            top = fmaxf(top, score(i));
        }
        top = warp_reduce<4>(top, Max());
        const float kept = exp2_fast(state.top[half] - top);
        state.top[half] = top;
        state.total[half] *= kept;
        UNROLL
        for (u32 i = 0; i < 2 * CHUNK_OCTETS; i++) state.total[half] += score(i) = exp2_fast(score(i) - top);
        state.each([&](u32, Four& sum) { sum[2 * half] *= kept, sum[2 * half + 1] *= kept; });
    }
}

template <class Problem>
DEVICE void attend_chunk(Attended& state, const Problem& problem, const Queries& queries, u32 chunk) {
    uint4 rows[STEPS][CHUNK_OCTETS];
    Four scores[CHUNK_OCTETS] = {};
    UNROLL
    for (u32 step = 0; step < STEPS; step++) {
        UNROLL
        for (u32 octet = 0; octet < CHUNK_OCTETS; octet++)
            rows[step][octet] = has_step(step) ? problem.key(staged_row(chunk, octet), col_of(step)) : uint4{};
        UNROLL
        for (u32 octet = 0; octet < CHUNK_OCTETS; octet++)
            mma_step(scores[octet], queries.values[step], rows[step][octet]);
    }
    sum_over_warps(scores);
    soften(state, scores, queries, chunk);

    UNROLL
    for (u32 octet = 0; octet < CHUNK_OCTETS; octet += 2) {
        const uint2 early = pack(scores[octet]), late = pack(scores[octet + 1]);
        UNROLL
        for (u32 step = 0; step < STEPS; step++) {
            const auto value = [&](u32 which) {
                if (step < Problem::KEPT_STEPS || !has_step(step)) return rows[step][which];
                return problem.value(staged_row(chunk, which), col_of(step));
            };
            const auto weigh = [&](u32 pair, u32 first, u32 second) {
                mma(state.weighted[step][pair], early.x, early.y, late.x, late.y, transpose(first), transpose(second));
            };
            const uint4 a = value(octet), b = value(octet + 1);
            weigh(0, a.x, b.x), weigh(1, a.y, b.y), weigh(2, a.z, b.z), weigh(3, a.w, b.w);
        }
    }
}

template <class Problem> DEVICE Attended attend_chunks(const Problem& problem, u32 first, u32 end, u32 keys) {
    const auto locate = [&](u32 chunk) {
        return problem.locate(min(chunk * CHUNK_KEYS + staged_place(lane()), keys - 1));
    };
    __syncthreads();
    fetch_chunk(problem, first, locate(first), keys);
    Queries queries;
    problem.load(queries);
    Attended state = {};
    UNROLL_BY(1)
    for (u32 chunk = first; chunk < end; chunk++) {
        // Following the page table overlaps the wait for this chunk.
        const u8* next = chunk + 1 < end ? locate(chunk + 1) : nullptr;
        await_copies<0>();
        __syncthreads();
        if (chunk + 1 < end) fetch_chunk(problem, chunk + 1, next, keys);
        attend_chunk(state, problem, queries, chunk);
    }
    UNROLL
    for (u32 half = 0; half < 2; half++) state.total[half] = warp_reduce<4>(state.total[half], Add());
    return state;
}

// A thread's part of one split's result in global memory: COUNT fours, then tops and totals.
DEVICE float4* partial(const Splitting& splitting, u32 split, u32 i) {
    return splitting.partials + ((blockIdx.x * splitting.max_splits + split) * (Attended::COUNT + 1) + i) * THREADS +
           threadIdx.x;
}

DEVICE Attended merge_splits(const Splitting& splitting, u32 splits) {
    const auto read = [&](u32 split, u32 i) { return four(load_fresh<float4>(partial(splitting, split, i))); };
    Attended merged = {};
    UNROLL_BY(8)
    for (u32 split = 0; split < splits; split++) {
        const Four tops = read(split, Attended::COUNT);
        UNROLL
        for (u32 half = 0; half < 2; half++) merged.top[half] = fmaxf(merged.top[half], tops[half]);
    }
    UNROLL_BY(1)
    for (u32 split = 0; split < splits; split++) {
        const Four tops = read(split, Attended::COUNT);
        const float kept[2] = {exp2_fast(tops[0] - merged.top[0]), exp2_fast(tops[1] - merged.top[1])};
        UNROLL
        for (u32 half = 0; half < 2; half++) merged.total[half] = fmaf(kept[half], tops[2 + half], merged.total[half]);
        merged.each([&](u32 i, Four& sum) {
            const Four part = read(split, i);
            UNROLL
            for (u32 j = 0; j < 4; j++) sum[j] = fmaf(kept[j / 2], part[j], sum[j]);
        });
    }
    return merged;
}

// Attends to this block's splits of `keys` keys. True in the warps that end up with the result.
template <class Problem>
DEVICE bool attend(Attended& state, const Problem& problem, u32 keys, const Splitting& splitting) {
    const u32 chunks = ceil_div(keys, CHUNK_KEYS), splits = splitting.splits(keys);
    if (blockIdx.y >= splits) return false;
    for (u32 split = blockIdx.y; split < (WALK ? splits : blockIdx.y + 1); split++) {
        state = attend_chunks(problem, chunks * split / splits, chunks * (split + 1) / splits, keys);
        if (splits == 1) return true;
        state.each([&](u32 i, Four& sum) { store_four(partial(splitting, split, i), sum); });
        store_four(partial(splitting, split, Attended::COUNT),
                   {state.top[0], state.top[1], state.total[0], state.total[1]});
    }
    if (!WALK && !last_warp(splitting.counters + blockIdx.x * WARPS + warp(), splits)) return false;
    state = merge_splits(splitting, splits);
    return true;
}
