// Exact selection of the best scores by one block.
//
// Three histograms find the rank of the worst winner, a digit at a time. Every pass reads the
// scores again, so there is no buffer of candidates that equal scores could overflow.
#pragma once
#include "common.cuh"

constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, BINS_PER_THREAD = BINS / THREADS;

// The winners are the scores above `rank`, and the first `ties` of those equal to it.
struct Threshold {
    u32 rank, ties;
};

DEVICE u32 rank_at(const float* scores, u32 index) { return score_rank(load_fresh<float>(scores + index)); }

DEVICE Threshold find_threshold(const float* scores, u32 count, u32 keep) {
    __shared__ u32 histogram[BINS];
    __shared__ Threshold found;
    Threshold so_far = {0, keep};
    u32 known = 0;
    UNROLL_BY(1)
    for (int unknown = 32; unknown > 0; unknown -= DIGIT_BITS) {
        const u32 shift = max(unknown - int(DIGIT_BITS), 0);
        for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) histogram[bin] = 0;
        __syncthreads();
        UNROLL_BY(4)
        for (u32 index = threadIdx.x; index < count; index += THREADS) {
            const u32 rank = rank_at(scores, index);
            if ((rank & known) == so_far.rank) atomicAdd(histogram + ((rank & ~known) >> shift), 1);
        }
        __syncthreads();
        // Threads take the bins from the top down.
        const u32 top_bin = BINS - 1 - threadIdx.x * BINS_PER_THREAD;
        u32 counts[BINS_PER_THREAD], mine = 0;
        UNROLL
        for (u32 i = 0; i < BINS_PER_THREAD; i++) mine += counts[i] = histogram[top_bin - i];
        u32 above = block_prefix(mine);
        UNROLL
        for (u32 i = 0; i < BINS_PER_THREAD; i++) {
            if (above < so_far.ties && so_far.ties <= above + counts[i])
                found = {so_far.rank | (top_bin - i) << shift, so_far.ties - above};
            above += counts[i];
        }
        __syncthreads();
        so_far = found;
        known = ~0u << shift;
    }
    return so_far;
}

// Calls `emit(place, index)` for the best `keep` of `count` scores, with places in the order of
// indices. Ties go to the lower index. Requires `0 < keep <= count`.
template <class Emit> DEVICE void select_best(const float* scores, u32 count, u32 keep, Emit emit) {
    const Threshold threshold = find_threshold(scores, count, keep);
    const u32 share = ceil_div(count, THREADS) * 32, first = warp() * share, end = min(first + share, count);
    u32 above = 0, equal = 0;
    UNROLL_BY(4)
    for (u32 index = first + lane(); index < end; index += 32) {
        const u32 rank = rank_at(scores, index);
        above += rank > threshold.rank;
        equal += rank == threshold.rank;
    }
    above = __shfl_sync(ALL_LANES, block_prefix(above), 0);
    equal = __shfl_sync(ALL_LANES, block_prefix(equal), 0);
    UNROLL_BY(2)
    for (u32 base = first; base < end; base += 32) {
        const u32 index = base + lane(), rank = rank_at(scores, min(index, end - 1));
        const bool is_above = index < end && rank > threshold.rank, is_equal = index < end && rank == threshold.rank;
        const u32 aboves = __ballot_sync(ALL_LANES, is_above), equals = __ballot_sync(ALL_LANES, is_equal);
        const u32 earlier_ties = equal + lanes_before(equals);
        if (is_above || (is_equal && earlier_ties < threshold.ties))
            emit(above + lanes_before(aboves) + min(earlier_ties, threshold.ties), index);
        above += __popc(aboves);
        equal += __popc(equals);
    }
}
