// The down GEMM of every expert, and the weighted sum of each row's results, in one of two ways.
//
// A small step has one launch, `moe_gather`. A block computes a few columns of the output for all
// the expert tiles, and adds the results in shared memory. Otherwise `moe_down` has a block for
// each expert tile and leaves the results in global memory, for `moe_combine`.
#include "expert_tiles.cuh"
#include "weights.cuh"

struct Params {
    Schedule schedule;
    // Index 0 is the routed experts, and index 1 the shared expert.
    Weights down[2];
    const bf16* inner;
    // A row for each pair. Without routed experts, this is `out`.
    bf16* results;
    bf16* out;
};

// Weighs and adds N columns of a row's pairs, in a fixed order.
template <u32 N, class ResultOf> DEVICE auto combine(const float* weights, u32 count, ResultOf result_of) {
    using Packed = decltype(pack(Floats<N>{}));
    Floats<N> sum = {};
    UNROLL_BY(8)
    for (u32 i = 0; i < count; i++) sum.add(weights[i], unpack(load<Packed>(result_of(i))));
    return pack(sum);
}

#ifdef KERNEL_moe_combine

// The grid is (rows, slices of a row).
KERNEL(moe_combine) {
    const u32 row = blockIdx.x, col = (blockIdx.y * THREADS + threadIdx.x) * 8, width = p.down[0].rows;
    if (row >= p.schedule.rows() || col >= width) return;
    const u32 count = p.schedule.pairs_per_row();
    await_inputs();
    const auto result_of = [&](u32 i) { return p.results + (u64(row) * count + i) * width + col; };
    store(p.out + u64(row) * width + col, combine<8>(p.schedule.weights + row * count, count, result_of));
}

#else
#include "gemm.cuh"

// Stores a warp's sums as the first columns of its pairs' results, which are `stride` apart.
template <class PairOf>
DEVICE void store_results(bf16* results, u32 stride, u32 cols, const Sums& sums, u32 count, PairOf pair_of) {
    sums.each_token(count, [&](u32 token, const float2(&values)[TILES]) {
        bf16* to = results + u64(pair_of(token)) * stride + 2 * quad();
        UNROLL
        for (u32 t = 0; t < TILES; t++) {
            // The width is a multiple of two tiles.
            if (t < 2 || t * TILE_ROWS < cols) store(to + t * TILE_ROWS, pack(values[t].x, values[t].y));
        }
    });
}

#ifdef KERNEL_moe_down

KERNEL(moe_down) {
    const Work work = listed_work(p.schedule);
    if (work.count == 0) return;
    const Weights& down = p.down[work.shared];
    const u32 tile = (blockIdx.x * ROW_WARPS + row_warp()) * TILES, col = tile * TILE_ROWS;
    Gemm gemm = whole_gemm(down, p.inner, down.cols, work.count);
    gemm.take(down, work.expert, tile, down.rows / TILE_ROWS);
    const auto pair_of = [](u32 token) { return tile_pairs[token]; };
    Sums sums;
    if (multiply(sums, gemm, pair_of, [] { await_inputs(); }))
        store_results(p.results + col, down.rows, down.rows - col, sums, work.count, pair_of);
}

#else

constexpr u32 BLOCK_COLS = TILES * TILE_ROWS;

// The block's copy of the schedule, and its columns of every result.
struct Gathered {
    // Indexed by `line_of` a pair's place in `order`.
    bf16 results[MAX_PAIRS + 1][BLOCK_COLS];
    ExpertTile expert_tiles[MAX_EXPERT_TILES];
    float weights[MAX_PAIRS];
    u16 order[MAX_PAIRS], place_of[MAX_PAIRS];
};

// A warp stores four alternate places at once. This permutation puts them in different banks.
DEVICE u32 line_of(u32 place) { return place ^ place / 4 % 2; }

DEVICE void copy_schedule(Gathered& to, const Schedule& schedule) {
    static_assert(sizeof(Gathered) <= SHARED_BYTES, "the host counts the same bytes");
    const u32 choices = schedule.choices(), all_pairs = schedule.rows() * schedule.pairs_per_row();
    for (u32 i = threadIdx.x; i < greater(MAX_PAIRS, MAX_EXPERT_TILES); i += THREADS) {
        const bool routed = i >= schedule.shared_tiles && i < MAX_EXPERT_TILES;
        const ExpertTile tile = routed ? schedule.expert_tiles[i - schedule.shared_tiles] : schedule.shared_tile(i);
        const u32 pair = i < choices ? schedule.order[i] : schedule.shared_pair(i - choices);
        const float weight = i < all_pairs ? schedule.weights[i] : 0.0f;
        // The shared expert's pairs follow the others in `order`.
        if (i < MAX_EXPERT_TILES)
            to.expert_tiles[i] = {tile.expert, routed ? tile.first : choices + tile.first, tile.count};
        if (i < all_pairs) to.order[i] = pair, to.place_of[pair] = i, to.weights[i] = weight;
    }
}

// Each warp takes every WARPS-th expert tile.
KERNEL(moe_gather) {
    Gathered& gathered = *reinterpret_cast<Gathered*>(dynamic_shared);
    const Schedule& schedule = p.schedule;
    const u32 rows = schedule.rows(), width = p.down[0].rows;
    const auto gemm_of = [&](u32 index) {
        const Weights& down = p.down[index < schedule.shared_tiles];
        Gemm gemm = whole_gemm(down, p.inner, down.cols, gathered.expert_tiles[index].count);
        gemm.take(down, gathered.expert_tiles[index].expert, blockIdx.x * TILES, width / TILE_ROWS);
        return gemm;
    };
    const auto look_ahead = [&](u32 index) {
        if (!PREFETCH || index >= MAX_EXPERT_TILES || gathered.expert_tiles[index].count == 0) return;
        const Gemm gemm = gemm_of(index);
        gemm.prefetch_slabs(0, gemm.end_slab);
    };
    if (SHARED_EXPERTS && warp() == 0)
        prefetch(p.down[1].tile(0, blockIdx.x * TILES).slabs, TILES * p.down[1].tile_bytes());
    if (rows == 0) return;
    await_inputs();
    copy_schedule(gathered, schedule);
    __syncthreads();

    UNROLL_BY(1)
    for (u32 index = warp(); index < MAX_EXPERT_TILES; index += WARPS) {
        const ExpertTile tile = gathered.expert_tiles[index];
        if (tile.count == 0) continue;
        const auto pair_of = [&](u32 token) -> u32 { return gathered.order[tile.first + token]; };
        const auto line_of_token = [&](u32 token) { return line_of(tile.first + token); };
        Sums sums;
        multiply(sums, gemm_of(index), pair_of, [&] { look_ahead(index + WARPS); });
        store_results(gathered.results[0], BLOCK_COLS, BLOCK_COLS, sums, tile.count, line_of_token);
    }
    __syncthreads();

    // A warp for each row.
    const u32 count = schedule.pairs_per_row(), col = 2 * lane();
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
