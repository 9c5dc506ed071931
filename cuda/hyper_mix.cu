// Hyper-connections in one launch, for STREAMS streams of HIDDEN values. HEAD is the model's head.
//
// The grid is (slices of 128 columns, sets of up to 16 results). A block updates its columns of
// every stream and multiplies them by `mix` on the tensor cores, with each f32 weight as the sum of
// two bf16. The last block of a set adds the slices in order and finishes its rows. A row's sums
// are the same however many rows a set has.
#include "tensor_core.cuh"

struct Params {
    Batch batch;
    Norm norm;
    const bf16* streams;
    // A row for each result: `streams` itself, or scratch memory for the head.
    bf16* updated;
    const bf16* branch;
    // May be null.
    const float* previous;
    float* next;
    const float* mix;
    const float* base;
    bf16* out;
    // `[result, slice, SQUARES + 1]`.
    float* partials;
    u32* counters;
    float scale[3], eps;
    u32 sinkhorn_rounds, set_rows;
};

constexpr u32 OVER = HEAD ? OVER_OUTPUTS : OVER_ROWS;
constexpr u32 MIXES = HEAD ? STREAMS : STREAMS * (STREAMS + 2), MIX_OCTETS = ceil_div(MIXES, 8);
// A row's mixes, then its sum of squares, padded so that four rows cover all banks.
constexpr u32 SQUARES = 8 * MIX_OCTETS, ROW_SUMS = (MIX_OCTETS + 1 | 1) * 8;
constexpr u32 CARRIED = STREAMS * (STREAMS + 1), SLICES = HIDDEN / (WARPS * STEP);
constexpr u32 MAX_SET_ROWS = 16;

__shared__ __align__(8) float sums[WARPS][MAX_SET_ROWS][ROW_SUMS];

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE u32 my_col() { return (blockIdx.x * WARPS + warp()) * STEP + 8 * member(); }

// Updates this lane's eight columns of each stream of one result.
DEVICE void update_streams(uint4 (&updated)[STREAMS], const Params& p, u32 result) {
    const u64 row = p.batch.source_row(OVER, result);
    const uint4 branch = load<uint4>(p.branch + row * HIDDEN + my_col());
    uint4 old[STREAMS];
    UNROLL
    for (u32 j = 0; j < STREAMS; j++)
        old[j] = p.previous ? load<uint4>(p.streams + (row * STREAMS + j) * HIDDEN + my_col()) : uint4{};
    UNROLL
    for (u32 k = 0; k < STREAMS; k++) {
        Eight sum = unpack(branch);
        if (p.previous) {
            const float* carried = p.previous + row * CARRIED;
            sum.scale(__ldg(carried + k));
            UNROLL
            for (u32 j = 0; j < STREAMS; j++) sum.add(__ldg(carried + STREAMS * (j + 1) + k), unpack(old[j]));
        }
        updated[k] = pack(sum);
        store(p.updated + (u64(result) * STREAMS + k) * HIDDEN + my_col(), updated[k]);
    }
}

// Leaves this warp's share of each row's sums in `sums`.
DEVICE void mix_slice(const Params& p, u32 first, u32 rows) {
    uint4 streams[2][STREAMS] = {};
    UNROLL
    for (u32 half = 0; half < 2; half++) {
        if (quad() + 8 * half < rows) update_streams(streams[half], p, first + quad() + 8 * half);
        float squares = 0.0f;
        UNROLL
        for (u32 j = 0; j < STREAMS; j++) squares += unpack(streams[half][j]).squares();
        squares = warp_reduce<4>(squares, Add());
        if (member() == 0 && quad() + 8 * half < rows) sums[warp()][quad() + 8 * half][SQUARES] = squares;
    }
    UNROLL_BY(STREAMS <= 4 ? MIX_OCTETS : 1)
    for (u32 octet = 0; octet < MIX_OCTETS; octet++) {
        const float* weights = p.mix + min(8 * octet + quad(), MIXES - 1) * STREAMS * HIDDEN + my_col();
        Four products = {};
        UNROLL
        for (u32 j = 0; j < STREAMS; j++) {
            Eight rest = load_eight(weights + j * HIDDEN);
            const uint4 leading = pack(rest), rows_of_stream[2] = {streams[0][j], streams[1][j]};
            rest.add(-1.0f, unpack(leading));
            mma_step(products, rows_of_stream, pack(rest));
            mma_step(products, rows_of_stream, leading);
        }
        UNROLL
        for (u32 half = 0; half < 2; half++)
            store(&sums[warp()][quad() + 8 * half][8 * octet + 2 * member()],
                  float2{products[2 * half], products[2 * half + 1]});
    }
}

// The argument of the sigmoid or softmax for mix `mix` of row `row` of the set.
DEVICE float logit(const Params& p, u32 row, u32 mix, u32 kind) {
    const float* totals = sums[0][row];
    return totals[mix] * p.norm.factor(totals[SQUARES], STREAMS * HIDDEN) * p.scale[kind] + p.base[mix];
}

// Writes `post` and `comb`. Eight lanes share a result, each with one row of `comb`.
DEVICE void carry(const Params& p, u32 first, u32 rows) {
    static_assert(THREADS == 8 * MAX_SET_ROWS && STREAMS <= 8, "eight lanes for each result");
    constexpr u32 LANES = STREAMS <= 4 ? 4 : 8;
    if (warp() * 4 >= rows) return;
    const u32 row = min(threadIdx.x / 8, rows - 1), j = min(threadIdx.x % 8, STREAMS - 1);
    const bool real = threadIdx.x % 8 < STREAMS;
    Floats<STREAMS> comb;
    const auto row_sum = [&] {
        float sum = 0.0f;
        UNROLL
        for (u32 k = 0; k < STREAMS; k++) sum += comb[k];
        return sum;
    };
    float top = -infinity();
    UNROLL
    for (u32 k = 0; k < STREAMS; k++) top = fmaxf(top, comb[k] = logit(p, row, STREAMS * (2 + j) + k, 2));
    UNROLL
    for (u32 k = 0; k < STREAMS; k++) comb[k] = expf(comb[k] - top);
    comb.scale(1.0f / row_sum());
    UNROLL
    for (u32 k = 0; k < STREAMS; k++) comb[k] += p.eps;
    for (u32 round = 0; round < max(p.sinkhorn_rounds, 1u); round++) {
        if (round > 0) comb.scale(__fdividef(1.0f, row_sum() + p.eps));
        UNROLL
        for (u32 k = 0; k < STREAMS; k++)
            comb[k] = __fdividef(comb[k], warp_reduce<LANES>(real ? comb[k] : 0.0f, Add()) + p.eps);
    }
    if (!real || threadIdx.x / 8 >= rows) return;
    float* next = p.next + u64(first + row) * CARRIED;
    next[j] = 2.0f * sigmoid(logit(p, row, STREAMS + j, 1));
    UNROLL
    for (u32 k = 0; k < STREAMS; k++) next[STREAMS * (j + 1) + k] = comb[k];
}

// The block writes `norm(Σ pre[j] · X[j])` for one result.
DEVICE void collapse(const Params& p, u32 first, u32 row) {
    constexpr u32 PIECES = ceil_div(HIDDEN, 8 * THREADS);
    const auto col_of = [](u32 piece) { return (piece * THREADS + threadIdx.x) * 8; };
    const u64 result = first + row;
    const float pre = sigmoid(logit(p, row, min(lane(), STREAMS - 1), 0)) + p.eps;
    Eight collapsed[PIECES] = {};
    UNROLL
    for (u32 j = 0; j < STREAMS; j++) {
        const float weight = __shfl_sync(ALL_LANES, pre, j);
        UNROLL
        for (u32 i = 0; i < PIECES; i++) {
            if (col_of(i) < HIDDEN)
                collapsed[i].add(weight,
                                 unpack(load_fresh<uint4>(p.updated + (result * STREAMS + j) * HIDDEN + col_of(i))));
        }
    }
    float squares = 0.0f;
    UNROLL
    for (u32 i = 0; i < PIECES; i++) squares += collapsed[i].squares();
    const float factor = p.norm.factor(block_reduce(squares, Add()), HIDDEN);
    UNROLL
    for (u32 i = 0; i < PIECES; i++) {
        if (col_of(i) < HIDDEN)
            store(p.out + result * HIDDEN + col_of(i),
                  pack(normalised(collapsed[i], factor, load_eight(p.norm.weight + col_of(i)))));
    }
}

KERNEL(hyper_mix, Params) {
    const u32 first = blockIdx.y * p.set_rows, live = p.batch.live(OVER);
    if (first >= live) return;
    const u32 rows = min(live - first, p.set_rows);
    const auto partial = [&](u32 row, u32 slice, u32 i) {
        return p.partials + (u64(first + row) * SLICES + slice) * (SQUARES + 1) + i;
    };
    const auto each_sum = [&](auto visit) {
        for (u32 i = threadIdx.x; i < rows * ROW_SUMS; i += THREADS) {
            if (i % ROW_SUMS <= SQUARES) visit(i / ROW_SUMS, i % ROW_SUMS);
        }
    };

    mix_slice(p, first, rows);
    __syncthreads();
    each_sum([&](u32 row, u32 i) {
        float sum = 0.0f;
        UNROLL
        for (u32 other = 0; other < WARPS; other++) sum += sums[other][row][i];
        *partial(row, blockIdx.x, i) = sum;
    });
    if (!last_block(p.counters + blockIdx.y, SLICES)) return;

    each_sum([&](u32 row, u32 i) {
        float sum = 0.0f;
        UNROLL
        for (u32 slice = 0; slice < SLICES; slice++) sum += load_fresh<float>(partial(row, slice, i));
        sums[0][row][i] = sum;
    });
    __syncthreads();
    for (u32 row = 0; row < rows; row++) collapse(p, first, row);
    if constexpr (!HEAD) carry(p, first, rows);
}
