// Lists the jobs of a step that has many choices. A warp routes each row, and then the last block
// sorts the visits by expert. Their order within a job varies, but changes no result.
#include "jobs.cuh"

struct Params {
    Schedule schedule;
    u32* counter;
};

__shared__ u32 cursors[EXPERTS];

// Calls `visit(choice, expert)` for each choice, with several loads in flight.
template <class Visit> DEVICE void each_choice(const Schedule& schedule, Visit visit) {
    constexpr u32 BATCH = 8;
    const u32 choices = schedule.choices();
    for (u32 first = threadIdx.x; first < choices; first += BATCH * THREADS) {
        u32 experts[BATCH];
        UNROLL
        for (u32 i = 0; i < BATCH; i++)
            experts[i] = load_fresh<u32>(schedule.router.chosen + min(first + i * THREADS, choices - 1));
        UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i * THREADS < choices) visit(first + i * THREADS, min(experts[i], EXPERTS - 1));
        }
    }
}

// Turns each expert's count of visits into its jobs and its first place in `order`.
DEVICE void list_jobs(const Schedule& schedule) {
    constexpr u32 SHARE = ceil_div(EXPERTS, THREADS);
    const u32 first = threadIdx.x * SHARE, end = min(first + SHARE, EXPERTS);
    u32 own_visits = 0, own_jobs = 0;
    for (u32 expert = first; expert < end; expert++) {
        own_visits += cursors[expert];
        own_jobs += ceil_div(cursors[expert], TOKENS);
    }
    u32 visit = block_prefix(own_visits), job = block_prefix(own_jobs);
    for (u32 expert = first; expert < end; expert++) {
        const u32 count = cursors[expert];
        for (u32 done = 0; done < count; done += TOKENS)
            schedule.jobs[job++] = {expert, visit + done, min(count - done, TOKENS)};
        cursors[expert] = visit;
        visit += count;
    }
}

KERNEL(moe_sort, Params) {
    const Schedule& schedule = p.schedule;
    const u32 row = blockIdx.x * WARPS + warp(), blocks = ceil_div(schedule.rows(), WARPS);
    if (blockIdx.x >= blocks) return;
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) cursors[expert] = 0;
    if (row < schedule.rows()) schedule.publish(row, schedule.router.choose(row));
    await_inputs();
    if (blocks == 1) __syncthreads();
    if (blocks > 1 && !last_block(p.counter, blocks)) return;

    for (u32 job = threadIdx.x; job < schedule.routed_jobs; job += THREADS) schedule.jobs[job].count = 0;
    each_choice(schedule, [](u32, u32 expert) { atomicAdd(cursors + expert, 1); });
    __syncthreads();
    list_jobs(schedule);
    __syncthreads();
    each_choice(schedule, [&](u32 choice, u32 expert) {
        schedule.order[atomicAdd(cursors + expert, 1)] = schedule.visit_of_choice(choice);
    });
}
