// How the launches of `moe` divide their work.
//
// A *visit* is one row's use of one expert. Row `r` has visits `r * visits_per_row() ..`, and if
// SHARED_EXPERTS is 1 the last of them is to the shared expert. A *job* is up to TOKENS visits to one
// expert. Jobs are numbered with the shared expert's first, and some may be empty.
#pragma once
#include "routing.cuh"

// A routed expert's job has the visits `order[first..][..count]`, and the shared one's those of
// the rows `first..`.
struct Job {
    u32 expert, first, count;
};

struct Schedule {
    Router router;
    u32* order;
    // The routed experts'.
    Job* jobs;
    // One for each visit.
    float* weights;
    u32 shared_jobs, routed_jobs;

    DEVICE u32 rows() const { return router.batch.live(); }
    DEVICE u32 choices() const { return rows() * router.per_token; }
    DEVICE u32 visits_per_row() const { return router.per_token + SHARED_EXPERTS; }
    DEVICE u32 visit_of_choice(u32 choice) const { return choice + SHARED_EXPERTS * (choice / router.per_token); }
    DEVICE u32 shared_visit(u32 row) const { return (row + 1) * visits_per_row() - 1; }

    DEVICE Job shared_job(u32 index) const {
        const u32 first = index * TOKENS, live = rows();
        return {0, first, first < live ? min(live - first, TOKENS) : 0};
    }

    // A warp stores a row's choices and their weights.
    DEVICE void publish(u32 row, u32 expert) const {
        router.record(row, expert);
        const float weight = router.weight(row, expert);
        if (lane() < visits_per_row()) weights[row * visits_per_row() + lane()] = weight;
    }
};

// The job of a block of a product, whose grid is (blocks of weight rows, jobs).
struct Work {
    bool shared;
    u32 expert, count;
};
__shared__ u32 visits[TOKENS];

// Fills in `visits`. The shared expert's jobs do not await the inputs, so their weights can come early.
template <class Find> DEVICE Work find_work(const Schedule& schedule, Find find_routed) {
    static_assert(TOKENS <= THREADS, "a thread for each visit");
    const bool shared = blockIdx.y < schedule.shared_jobs;
    const Job job = shared ? schedule.shared_job(blockIdx.y) : find_routed(blockIdx.y - schedule.shared_jobs);
    if (shared && threadIdx.x < job.count) visits[threadIdx.x] = schedule.shared_visit(job.first + threadIdx.x);
    __syncthreads();
    return {shared, job.expert, job.count};
}

// For a launch that comes after the one that listed the jobs.
DEVICE Work listed_work(const Schedule& schedule) {
    return find_work(schedule, [&](u32 index) {
        await_inputs();
        const Job job = schedule.jobs[index];
        if (threadIdx.x < job.count) visits[threadIdx.x] = schedule.order[job.first + threadIdx.x];
        return job;
    });
}
