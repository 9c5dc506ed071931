// Lists the expert tiles of a step that has many choices. A warp routes each row, and then the last
// block sorts the token-expert pairs by expert. Their order within a tile varies, but changes no
// result.
#include "expert_tiles.cuh"

struct Params {
    Schedule schedule;
    u32* counter;
};

__shared__ u32 cursors[EXPERTS];

// Calls `body(choice, expert)` for each choice, with several loads in flight.
template <class Body> DEVICE void each_choice(const Schedule& schedule, Body body) {
    constexpr u32 BATCH = 8;
    const u32 choices = schedule.choices();
    for (u32 first = threadIdx.x; first < choices; first += BATCH * THREADS) {
        u32 experts[BATCH];
        UNROLL
        for (u32 i = 0; i < BATCH; i++)
            experts[i] = load_fresh<u32>(schedule.router.chosen + min(first + i * THREADS, choices - 1));
        UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i * THREADS < choices) body(first + i * THREADS, min(experts[i], EXPERTS - 1));
        }
    }
}

// Turns each expert's count of pairs into its expert tiles and its first place in `order`.
DEVICE void list_expert_tiles(const Schedule& schedule) {
    constexpr u32 SHARE = ceil_div(EXPERTS, THREADS);
    const u32 first = threadIdx.x * SHARE, end = min(first + SHARE, EXPERTS);
    u32 own_pairs = 0, own_tiles = 0;
    for (u32 expert = first; expert < end; expert++) {
        own_pairs += cursors[expert];
        own_tiles += ceil_div(cursors[expert], TOKENS);
    }
    u32 pair = block_prefix(own_pairs), tile = block_prefix(own_tiles);
    for (u32 expert = first; expert < end; expert++) {
        const u32 count = cursors[expert];
        for (u32 done = 0; done < count; done += TOKENS)
            schedule.expert_tiles[tile++] = {expert, pair + done, min(count - done, TOKENS)};
        cursors[expert] = pair;
        pair += count;
    }
}

KERNEL(moe_sort) {
    const Schedule& schedule = p.schedule;
    const u32 row = blockIdx.x * WARPS + warp(), blocks = ceil_div(schedule.rows(), WARPS);
    if (blockIdx.x >= blocks) return;
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) cursors[expert] = 0;
    if (row < schedule.rows()) schedule.publish(row, schedule.router.choose(row));
    await_inputs();
    if (blocks == 1) __syncthreads();
    if (blocks > 1 && !last_block(p.counter, blocks)) return;

    for (u32 tile = threadIdx.x; tile < schedule.routed_tiles; tile += THREADS) schedule.expert_tiles[tile].count = 0;
    each_choice(schedule, [](u32, u32 expert) { atomicAdd(cursors + expert, 1); });
    __syncthreads();
    list_expert_tiles(schedule);
    __syncthreads();
    each_choice(schedule, [&](u32 choice, u32 expert) {
        schedule.order[atomicAdd(cursors + expert, 1)] = schedule.pair_of_choice(choice);
    });
}
