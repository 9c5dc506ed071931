// The first half of every expert: `inner = activate(gate · x, up · x)` for each visit.
//
// `moe_sort` has listed the jobs, unless the step has at most UNSORTED_CHOICES choices. Then every
// block routes the rows and finds its job by itself, which saves a launch, and the first block of
// each job lists it for `moe_down`.
#include "jobs.cuh"
#include "product.cuh"

struct Params {
    Schedule schedule;
    // Each is the routed experts', then the shared one's.
    Weights gate[2], up[2], down[2];
    const bf16* x;
    // A row for each visit.
    bf16* inner;
    float limit;
};

// Choice `leader` leads a job if a multiple of TOKENS choices of its expert come before it.
DEVICE Job job_led_by(const Schedule& schedule, u32 leader) {
    __shared__ u32 experts[greater(UNSORTED_CHOICES, 1)];
    const u32 choices = schedule.choices();
    const bool lists = blockIdx.x == 0;
    if (leader >= choices && !lists) return {};
    for (u32 row = warp(); row < schedule.rows(); row += WARPS) {
        const u32 expert = schedule.router.choose(row);
        if (schedule.router.chooses()) experts[row * schedule.router.per_token + lane()] = expert;
        if (lists && leader == 0) schedule.publish(row, expert);
    }
    await_inputs();
    __syncthreads();

    Job job = {leader < choices ? experts[leader] : 0};
    u32 earlier = 0;
    for (u32 base = 0; base < choices && leader < choices; base += 32) {
        const u32 choice = base + lane(), expert = choice < choices ? experts[choice] : EXPERTS;
        const bool same = expert == job.expert, joins = same && choice >= leader;
        const u32 joining = __ballot_sync(ALL_LANES, joins), place = job.count + lanes_before(joining);
        if (warp() == 0 && joins && place < TOKENS) visits[place] = schedule.visit_of_choice(choice);
        earlier += __popc(__ballot_sync(ALL_LANES, same && !joins));
        job.first += __popc(__ballot_sync(ALL_LANES, expert < job.expert));
        job.count += __popc(joining);
    }
    job.first += earlier;
    job.count = earlier % TOKENS == 0 ? min(job.count, TOKENS) : 0;
    if (lists && warp() == 0) {
        __syncwarp();
        if (lane() == 0) schedule.jobs[leader] = job;
        for (u32 i = lane(); i < job.count; i += 32) schedule.order[job.first + i] = visits[i];
    }
    return job;
}

DEVICE float activate(float gate, float up, float limit) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

// In a small step the next launch cannot know its weights early, so each block asks for a share.
DEVICE void prefetch_down(const Weights& down, u32 expert) {
    const u32 tiles = down.rows / TILE_ROWS;
    const u32 first = tiles * blockIdx.x / gridDim.x, end = tiles * (blockIdx.x + 1) / gridDim.x;
    if (warp() == 0) prefetch(down.tile(expert, first).slabs, (end - first) * down.tile_bytes());
}

// A warp takes the same rows of `gate` and `up`, so the activation needs no exchange.
KERNEL(moe_up, Params) {
    constexpr u32 PAIRS = TILES / 2;
    const Schedule& schedule = p.schedule;
    const Work work = UNSORTED_CHOICES ? find_work(schedule, [&](u32 index) { return job_led_by(schedule, index); })
                                       : listed_work(schedule);
    if (work.count == 0) return;
    const Weights& gate = p.gate[work.shared];
    const u32 tile = (blockIdx.x * ROW_WARPS + row_warp()) * PAIRS, tiles = gate.rows / TILE_ROWS;
    Product product = whole_product(gate, p.x, gate.cols, work.count);
    product.take<PAIRS>(gate, work.expert, tile, tiles);
    product.take<PAIRS>(p.up[work.shared], work.expert, tile, tiles, PAIRS);

    Sums sums;
    const auto ready = [&] {
        if (PREFETCH_DOWN) prefetch_down(p.down[work.shared], work.expert);
        await_inputs();
    };
    if (!multiply(sums, product, [&](u32 token) { return visits[token] / schedule.visits_per_row(); }, ready)) return;
    // The width is a multiple of 32, so an active warp has all of its tiles.
    sums.each_token(work.count, [&](u32 token, const float2(&pairs)[TILES]) {
        bf16* to = p.inner + u64(visits[token]) * gate.rows + tile * TILE_ROWS + 2 * quad();
        UNROLL
        for (u32 t = 0; t < PAIRS; t++) {
            const float2 gates = pairs[t], ups = pairs[PAIRS + t];
            store(to + t * TILE_ROWS, pack(activate(gates.x, ups.x, p.limit), activate(gates.y, ups.y, p.limit)));
        }
    });
}
