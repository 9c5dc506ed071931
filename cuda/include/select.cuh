// Exact top-k by one block, with a radix select.
//
// Up to three histograms find the rank of the worst winner, a digit at a time. A thread keeps HELD
// scores in registers. If there are more than the block holds, every pass reads them again, so
// there is no buffer of candidates that equal scores could overflow.
#pragma once
#include "common.cuh"

constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, BINS_PER_THREAD = BINS / THREADS;
constexpr u32 HELD_SCORES = THREADS * HELD;
static_assert(HELD_SCORES < 1 << 16, "two counts share a word");

// The ranks of a list of scores, a tile at a time.
struct Ranks {
    const float* scores;
    u32 count;
    u32 at[HELD];

    DEVICE static u32 index(u32 tile, u32 i) { return tile + (warp() * HELD + i) * 32 + lane(); }

    DEVICE void read(u32 tile) {
        UNROLL
        for (u32 i = 0; i < HELD; i++) at[i] = score_rank(load_fresh<float>(scores + min(index(tile, i), count - 1)));
    }

    // Calls `visit(tile)` with each tile in `at`.
    template <class Visit> DEVICE void each_tile(Visit visit) {
        UNROLL_BY(1)
        for (u32 tile = 0; tile < count; tile += HELD_SCORES) {
            if (count > HELD_SCORES) read(tile);
            visit(tile);
        }
    }

    // Calls `visit(index, rank, exists)` in a warp that has any score of the tile.
    template <class Visit> DEVICE void each(u32 tile, Visit visit) const {
        if (tile + warp() * HELD * 32 >= count) return;
        UNROLL
        for (u32 i = 0; i < HELD; i++) visit(index(tile, i), at[i], index(tile, i) < count);
    }
};

// The winners are the scores above `rank`, and the first `ties` of those equal to it.
struct Threshold {
    u32 rank, ties;
    // Every score from `rank` up wins, so its later digits do not matter.
    bool settled;
};

DEVICE Threshold find_threshold(Ranks& ranks, u32 keep) {
    __shared__ u32 histogram[BINS];
    __shared__ Threshold found;
    for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) histogram[bin] = 0;
    __syncthreads();
    Threshold so_far = {0, keep};
    u32 known = 0;
    UNROLL_BY(1)
    for (int unknown = 32; unknown > 0 && !so_far.settled; unknown -= DIGIT_BITS) {
        const u32 shift = max(unknown - int(DIGIT_BITS), 0);
        ranks.each_tile([&](u32 tile) {
            ranks.each(tile, [&](u32, u32 rank, bool exists) {
                if (exists && (rank & known) == so_far.rank) atomicAdd(histogram + ((rank & ~known) >> shift), 1);
            });
        });
        __syncthreads();
        // Threads take the bins from the top down, and leave them empty.
        const u32 top_bin = BINS - 1 - threadIdx.x * BINS_PER_THREAD;
        u32 counts[BINS_PER_THREAD], mine = 0;
        UNROLL
        for (u32 i = 0; i < BINS_PER_THREAD; i++)
            mine += counts[i] = histogram[top_bin - i], histogram[top_bin - i] = 0;
        u32 above = block_prefix(mine);
        UNROLL
        for (u32 i = 0; i < BINS_PER_THREAD; i++) {
            if (above < so_far.ties && so_far.ties <= above + counts[i])
                found = {so_far.rank | (top_bin - i) << shift, so_far.ties - above, so_far.ties == above + counts[i]};
            above += counts[i];
        }
        __syncthreads();
        so_far = found;
        known = ~0u << shift;
    }
    return so_far;
}

// Leaves in `winners`, which is shared memory, the ascending indices of the best `keep` of `count`
// scores. Ties go to the lower index. Requires `0 < keep <= count`.
DEVICE void select_best(u32* winners, const float* scores, u32 count, u32 keep) {
    __shared__ u32 tile_total;
    Ranks ranks = {scores, count};
    if (count <= HELD_SCORES) ranks.read(0);
    const Threshold threshold = find_threshold(ranks, keep);
    u32 earlier_above = 0, earlier_equal = 0;
    ranks.each_tile([&](u32 tile) {
        u32 mine = 0;
        ranks.each(tile, [&](u32, u32 rank, bool exists) {
            if (exists) mine += rank > threshold.rank ? 1 : rank == threshold.rank ? 1 << 16 : 0;
        });
        const u32 before = block_prefix(mine), before_warp = __shfl_sync(ALL_LANES, before, 0);
        if (threadIdx.x == THREADS - 1) tile_total = before + mine;
        u32 above = earlier_above + (before_warp & 0xffff), equal = earlier_equal + (before_warp >> 16);
        ranks.each(tile, [&](u32 index, u32 rank, bool exists) {
            const bool is_above = exists && rank > threshold.rank, is_equal = exists && rank == threshold.rank;
            const u32 aboves = __ballot_sync(ALL_LANES, is_above), equals = __ballot_sync(ALL_LANES, is_equal);
            const u32 earlier_ties = equal + lanes_before(equals);
            if (is_above || (is_equal && earlier_ties < threshold.ties))
                winners[above + lanes_before(aboves) + min(earlier_ties, threshold.ties)] = index;
            above += __popc(aboves);
            equal += __popc(equals);
        });
        __syncthreads();
        earlier_above += tile_total & 0xffff, earlier_equal += tile_total >> 16;
    });
}
