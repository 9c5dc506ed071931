// A warp for each row chooses its experts: from a table if BY_TOKEN, else by repeated arg-max.
#include "routing.cuh"

struct Params {
    Batch batch;
    const float* logits;
    // The table or the biases.
    const u32* by;
    u32* chosen;
    u32 per_token;
};

constexpr u32 PER_LANE = ceil_div(EXPERTS, 32);

KERNEL(route, Params) {
    const u32 row = blockIdx.x * WARPS + warp();
    if (row >= p.batch.live()) return;
    u32* chosen = p.chosen + row * p.per_token;
    if constexpr (BY_TOKEN) {
        if (lane() < p.per_token) chosen[lane()] = p.by[p.batch.row(row).token * p.per_token + lane()];
        return;
    }
    u64 left[PER_LANE] = {};
    UNROLL
    for (u32 i = 0; i < PER_LANE; i++) {
        const u32 expert = i * 32 + lane();
        if (expert < EXPERTS)
            left[i] = contender(affinity(p.logits[row * EXPERTS + expert]) + __uint_as_float(p.by[expert]), expert);
    }
    for (u32 place = 0; place < p.per_token; place++) {
        u64 best = 0;
        UNROLL
        for (u32 i = 0; i < PER_LANE; i++) best = max(best, left[i]);
        best = warp_reduce(best, Max());
        UNROLL
        for (u32 i = 0; i < PER_LANE; i++) left[i] = left[i] == best ? 0 : left[i];
        if (lane() == 0) chosen[place] = min(contender_index(best), EXPERTS - 1);
    }
}
