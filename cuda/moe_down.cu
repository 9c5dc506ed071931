// The second half of every expert, and the weighted sum of each row's results, in one of two ways.
//
// A small step has one launch, `moe_gather`. A block takes a few columns of the output through all
// the jobs, so the results meet in its shared memory. Otherwise `moe_down` has a block for each job
// and leaves the results in global memory, for `moe_combine`.
#include "jobs.cuh"
#include "weights.cuh"

struct Params {
    Schedule schedule;
    // The routed experts', then the shared one's.
    Weights down[2];
    const bf16* inner;
    // A row for each visit. Without routed experts, this is `out`.
    bf16* results;
    bf16* out;
};

// Weighs and adds N columns of a row's visits, in a fixed order.
template <u32 N, class ResultOf> DEVICE auto combine(const float* weights, u32 count, ResultOf result_of) {
    using Packed = decltype(pack(Floats<N>{}));
    Floats<N> sum = {};
    UNROLL_BY(8)
    for (u32 i = 0; i < count; i++) sum.add(weights[i], unpack(load<Packed>(result_of(i))));
    return pack(sum);
}

#ifdef KERNEL_moe_combine

// The grid is (rows, slices of a row).
KERNEL(moe_combine, Params) {
    const u32 row = blockIdx.x, col = (blockIdx.y * THREADS + threadIdx.x) * 8, width = p.down[0].rows;
    if (row >= p.schedule.rows() || col >= width) return;
    const u32 count = p.schedule.visits_per_row();
    await_inputs();
    const auto result_of = [&](u32 i) { return p.results + (u64(row) * count + i) * width + col; };
    store(p.out + u64(row) * width + col, combine<8>(p.schedule.weights + row * count, count, result_of));
}

#else
#include "product.cuh"

// Stores a warp's sums as the first columns of its visits' results, which are `stride` apart.
template <class VisitOf>
DEVICE void store_results(bf16* results, u32 stride, u32 cols, const Sums& sums, u32 count, VisitOf visit_of) {
    sums.each_token(count, [&](u32 token, const float2(&pairs)[TILES]) {
        bf16* to = results + u64(visit_of(token)) * stride + 2 * quad();
        UNROLL
        for (u32 t = 0; t < TILES; t++) {
            // The width is a multiple of two tiles.
            if (t < 2 || t * TILE_ROWS < cols) store(to + t * TILE_ROWS, pack(pairs[t].x, pairs[t].y));
        }
    });
}

#ifdef KERNEL_moe_down

KERNEL(moe_down, Params) {
    const Work work = listed_work(p.schedule);
    if (work.count == 0) return;
    const Weights& down = p.down[work.shared];
    const u32 tile = (blockIdx.x * ROW_WARPS + row_warp()) * TILES, col = tile * TILE_ROWS;
    Product product = whole_product(down, p.inner, down.cols, work.count);
    product.take(down, work.expert, tile, down.rows / TILE_ROWS);
    const auto visit_of = [](u32 token) { return visits[token]; };
    Sums sums;
    if (multiply(sums, product, visit_of, [] { await_inputs(); }))
        store_results(p.results + col, down.rows, down.rows - col, sums, work.count, visit_of);
}

#else

constexpr u32 BLOCK_COLS = TILES * TILE_ROWS;

// The block's copy of the schedule, and its columns of every result.
struct Gathered {
    // By `line_of` a visit's place in `order`.
    bf16 results[MAX_VISITS + 1][BLOCK_COLS];
    Job jobs[MAX_JOBS];
    float weights[MAX_VISITS];
    u16 order[MAX_VISITS], place_of[MAX_VISITS];
};

// A warp stores every other one of eight places at once, and these lie in different banks.
DEVICE u32 line_of(u32 place) { return place ^ place / 4 % 2; }

DEVICE void copy_schedule(Gathered& to, const Schedule& schedule) {
    static_assert(sizeof(Gathered) <= SHARED_BYTES, "the host counts the same bytes");
    const u32 choices = schedule.choices(), all_visits = schedule.rows() * schedule.visits_per_row();
    for (u32 i = threadIdx.x; i < greater(MAX_VISITS, MAX_JOBS); i += THREADS) {
        const bool routed = i >= schedule.shared_jobs && i < MAX_JOBS;
        const Job job = routed ? schedule.jobs[i - schedule.shared_jobs] : schedule.shared_job(i);
        const u32 visit = i < choices ? schedule.order[i] : schedule.shared_visit(i - choices);
        const float weight = i < all_visits ? schedule.weights[i] : 0.0f;
        // The shared expert's visits follow the others in `order`.
        if (i < MAX_JOBS) to.jobs[i] = {job.expert, routed ? job.first : choices + job.first, job.count};
        if (i < all_visits) to.order[i] = visit, to.place_of[visit] = i, to.weights[i] = weight;
    }
}

// Each warp takes every WARPS-th job.
KERNEL(moe_gather, Params) {
    Gathered& gathered = *reinterpret_cast<Gathered*>(dynamic_shared);
    const Schedule& schedule = p.schedule;
    const u32 rows = schedule.rows(), width = p.down[0].rows;
    const auto product_of = [&](u32 index) {
        const Weights& down = p.down[index < schedule.shared_jobs];
        Product product = whole_product(down, p.inner, down.cols, gathered.jobs[index].count);
        product.take(down, gathered.jobs[index].expert, blockIdx.x * TILES, width / TILE_ROWS);
        return product;
    };
    const auto look_ahead = [&](u32 index) {
        if (!PREFETCH || index >= MAX_JOBS || gathered.jobs[index].count == 0) return;
        const Product product = product_of(index);
        product.prefetch_slabs(0, product.end_slab);
    };
    if (SHARED_EXPERTS && warp() == 0)
        prefetch(p.down[1].tile(0, blockIdx.x * TILES).slabs, TILES * p.down[1].tile_bytes());
    if (rows == 0) return;
    await_inputs();
    copy_schedule(gathered, schedule);
    __syncthreads();

    UNROLL_BY(1)
    for (u32 index = warp(); index < MAX_JOBS; index += WARPS) {
        const Job job = gathered.jobs[index];
        if (job.count == 0) continue;
        const auto visit_of = [&](u32 token) -> u32 { return gathered.order[job.first + token]; };
        const auto line_of_token = [&](u32 token) { return line_of(job.first + token); };
        Sums sums;
        multiply(sums, product_of(index), visit_of, [&] { look_ahead(index + WARPS); });
        store_results(gathered.results[0], BLOCK_COLS, BLOCK_COLS, sums, job.count, line_of_token);
    }
    __syncthreads();

    // A warp for each row.
    const u32 count = schedule.visits_per_row(), col = 2 * lane();
    for (u32 row = warp(); row < rows && col < BLOCK_COLS; row += WARPS) {
        const auto result_of = [&](u32 i) {
            return gathered.results[line_of(gathered.place_of[row * count + i])] + col;
        };
        store(p.out + u64(row) * width + blockIdx.x * BLOCK_COLS + col,
              combine<2>(gathered.weights + row * count, count, result_of));
    }
}

#endif
#endif
