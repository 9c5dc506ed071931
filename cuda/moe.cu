// The routed experts and the shared one: `moe_up`, then `moe_down`, after `moe_group` if GROUPED.
//
// A *visit* is one row's use of one expert. Row `r` has visits `r * (per_token + 1) ..`, and the
// last of them is to the shared expert. A *job* is up to TOKENS visits to one expert. The products'
// grid is (blocks of weight rows, jobs), with the shared expert's jobs first. Small steps find
// their jobs by reading `chosen`, which saves the first launch.
#include "routing.cuh"

// The visits `order[first..][..count]`.
struct Job {
    u32 expert, first, count;
};

struct Routing {
    Batch batch;
    const u32* chosen;
    u32* order;
    Job* jobs;
    u32 experts, per_token, max_jobs;

    DEVICE u32 visits_per_row() const { return per_token + 1; }
    DEVICE u32 choices() const { return batch.live() * per_token; }
    DEVICE u32 expert_of(u32 choice) const { return min(chosen[choice], experts - 1); }
    DEVICE u32 visit_of(u32 choice) const { return choice + choice / per_token; }
};

#ifdef KERNEL_moe_group

// One block sorts the visits by expert. Their order within a job varies, but changes no result.
KERNEL(moe_group, Routing) {
    u32* cursors = reinterpret_cast<u32*>(dynamic_shared);
    const u32 choices = p.choices(), share = ceil_div(p.experts, THREADS);
    const u32 first_expert = threadIdx.x * share, end_expert = min(first_expert + share, p.experts);
    for (u32 expert = first_expert; expert < end_expert; expert++) cursors[expert] = 0;
    for (u32 job = threadIdx.x; job < p.max_jobs; job += THREADS) p.jobs[job].count = 0;
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < choices; choice += THREADS) atomicAdd(cursors + p.expert_of(choice), 1);
    __syncthreads();

    u32 visits = 0, jobs = 0;
    for (u32 expert = first_expert; expert < end_expert; expert++) {
        visits += cursors[expert];
        jobs += ceil_div(cursors[expert], TOKENS);
    }
    u32 visit = block_prefix(visits), job = block_prefix(jobs);
    for (u32 expert = first_expert; expert < end_expert; expert++) {
        const u32 count = cursors[expert];
        for (u32 done = 0; done < count; done += TOKENS)
            p.jobs[job++] = {expert, visit + done, min(count - done, TOKENS)};
        cursors[expert] = visit;
        visit += count;
    }
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < choices; choice += THREADS)
        p.order[atomicAdd(cursors + p.expert_of(choice), 1)] = p.visit_of(choice);
}

#else
#include "product.cuh"

// The job of this block. Its visits are in `visits`.
struct Work {
    bool shared;
    u32 expert, count;
};
__shared__ u32 visits[TOKENS];

// Choice `leader` leads a job if a multiple of TOKENS choices of its expert come before it. Every
// warp works that out for itself.
DEVICE Work job_led_by(const Routing& routing, u32 leader) {
    const u32 choices = routing.choices();
    if (leader >= choices) return {};
    const u32 expert = routing.expert_of(leader);
    u32 earlier = 0, count = 0;
    for (u32 base = 0; base < choices; base += 32) {
        const u32 choice = base + lane();
        const bool same = choice < choices && routing.expert_of(choice) == expert, joins = same && choice >= leader;
        const u32 joining = __ballot_sync(ALL_LANES, joins), place = count + lanes_before(joining);
        if (warp() == 0 && joins && place < TOKENS) visits[place] = routing.visit_of(choice);
        earlier += __popc(__ballot_sync(ALL_LANES, same && !joins));
        count += __popc(joining);
    }
    return {false, expert, earlier % TOKENS == 0 ? min(count, TOKENS) : 0};
}

DEVICE Work find_work(const Routing& routing) {
    static_assert(TOKENS <= THREADS, "a thread for each visit");
    const u32 shared_jobs = gridDim.y - routing.max_jobs;
    Work work;
    if (blockIdx.y < shared_jobs) {
        const u32 first = blockIdx.y * TOKENS, live = routing.batch.live();
        work = {true, 0, first < live ? min(live - first, TOKENS) : 0};
        if (threadIdx.x < work.count) visits[threadIdx.x] = (first + threadIdx.x + 1) * routing.visits_per_row() - 1;
    } else if constexpr (GROUPED) {
        const Job job = routing.jobs[blockIdx.y - shared_jobs];
        work = {false, job.expert, job.count};
        if (threadIdx.x < work.count) visits[threadIdx.x] = routing.order[job.first + threadIdx.x];
    } else {
        work = job_led_by(routing, blockIdx.y - shared_jobs);
    }
    __syncthreads();
    return work;
}

#ifdef KERNEL_moe_up

struct Params {
    Routing routing;
    // Each is the routed experts', then the shared one's.
    Weights gate[2], up[2];
    const bf16* x;
    // A row for each visit.
    bf16* inner;
    float limit;
};

DEVICE float activate(float gate, float up, float limit) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

// A warp takes the same rows of `gate` and `up`, so the activation needs no exchange.
KERNEL(moe_up, Params) {
    static_assert(TILES == 2, "a tile of each matrix");
    const Work work = find_work(p.routing);
    if (work.count == 0) return;
    const Weights& gate = p.gate[work.shared];
    const u32 tile = blockIdx.x * ROW_WARPS + row_warp();
    Product product = whole_product(gate, p.x, gate.cols, work.count);
    product.active = tile * TILE_ROWS < gate.rows;
    product.tiles[0] = gate.tile(work.expert, tile);
    product.tiles[1] = p.up[work.shared].tile(work.expert, tile);

    Sums sums;
    if (!multiply(sums, product, [&](u32 token) { return visits[token] / p.routing.visits_per_row(); })) return;
    sums.each_token(work.count, [&](u32 token, const float2(&pairs)[TILES]) {
        const u32 pair = pack(activate(pairs[0].x, pairs[1].x, p.limit), activate(pairs[0].y, pairs[1].y, p.limit));
        store(p.inner + u64(visits[token]) * gate.rows + tile * TILE_ROWS + 2 * quad(), pair);
    });
}

#else

struct Params {
    Routing routing;
    Weights down[2];
    const bf16* inner;
    // A row for each visit. Without routed experts, this is `out`.
    bf16* results;
    const float* logits;
    u32* counters;
    bf16* out;
    float scale;
};

constexpr u32 BLOCK_ROWS = ROW_WARPS * TILES * TILE_ROWS;

// One warp weighs and adds this block's columns of all of a row's results, in a fixed order.
DEVICE void combine(const Params& p, u32 row, u32 width) {
    static_assert(BLOCK_ROWS <= 32 * 8, "eight columns for each lane");
    const Routing& routing = p.routing;
    const bool routed = lane() < routing.per_token;
    const float mine =
        routed ? affinity(p.logits[row * routing.experts + routing.expert_of(row * routing.per_token + lane())]) : 0.0f;
    const float total = warp_reduce(mine, Add());
    const float weight = routed ? p.scale * mine / (total + 1e-20f) : 1.0f;
    const u32 col = blockIdx.x * BLOCK_ROWS + lane() * 8;
    const bool inside = lane() * 8 < BLOCK_ROWS && col < width;
    const bf16* results = p.results + u64(row) * routing.visits_per_row() * width + col;
    Eight sum = {};
    UNROLL_BY(8)
    for (u32 i = 0; i < routing.visits_per_row(); i++) {
        const uint4 result = inside ? load_fresh<uint4>(results + i * width) : uint4{};
        sum.add(__shfl_sync(ALL_LANES, weight, i), unpack(result));
    }
    if (inside) store(p.out + u64(row) * width + col, pack(sum));
}

// Whichever block finishes a row's last visit combines the row.
KERNEL(moe_down, Params) {
    const Work work = find_work(p.routing);
    if (work.count == 0) return;
    const Weights& down = p.down[work.shared];
    Product product = whole_product(down, p.inner, down.cols, work.count);
    const u32 tile = take_tiles(product, down, work.expert, 0, down.rows / TILE_ROWS, blockIdx.x);

    Sums sums;
    if (multiply(sums, product, [&](u32 token) { return visits[token]; })) {
        // The width is a multiple of 32, so an active warp has all of its tiles.
        sums.each_token(work.count, [&](u32 token, const float2(&pairs)[TILES]) {
            bf16* result = p.results + u64(visits[token]) * down.rows + tile * TILE_ROWS + 2 * quad();
            UNROLL
            for (u32 t = 0; t < TILES; t++) store(result + t * TILE_ROWS, pack(pairs[t].x, pairs[t].y));
        });
    }
    if (p.routing.per_token == 0) return;

    __syncthreads();
    const u32 token = lane() * WARPS + warp(), parties = p.routing.visits_per_row();
    const u32 row = token < work.count ? visits[token] / parties : 0;
    const bool last = token < work.count && arrive(p.counters + row * gridDim.x + blockIdx.x, parties);
    __syncwarp();
    for (u32 left = __ballot_sync(ALL_LANES, last); left != 0; left &= left - 1)
        combine(p, __shfl_sync(ALL_LANES, row, __ffs(left) - 1), down.rows);
}

#endif
#endif
