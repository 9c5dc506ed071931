// V4's attention. A block takes 16 heads of one row, over the window and then the entries, all
// stored as Stored. The grid is (rows times sets of heads, splits); if WALK, blocks stride over the
// first and there is no second.
#include "attention.cuh"

struct Params {
    Batch batch;
    Rope rope;
    Splitting splitting;
    const bf16* queries;
    const float* sinks;
    const u8* fresh;
    Ring ring;
    Pool pool;
    // Null for all entries.
    const u32* selected;
    bf16* out;
    // `ratio` is 0 without entries.
    u32 heads, window_tokens, ratio, keep, causal;
    float eps;
};

struct Problem {
    static constexpr u32 ROW_BYTES = Stored::BYTES;
    // Only expanding is dear enough to spend the registers on, and walking leaves too few.
    static constexpr u32 KEPT_STEPS = Stored::ENCODING == ENCODED_BF16 || WALK ? 0 : 3;

    const Params& p;
    u32 index, first_head;
    Row row;

    // How many later rows this one sees.
    DEVICE u32 ahead() const { return p.causal ? 0 : row.after; }
    DEVICE u32 window() const { return min(p.window_tokens, row.position + ahead() + 1); }
    DEVICE u32 keys() const { return window() + (p.ratio ? min((row.position + 1) / p.ratio, p.keep) : 0); }
    DEVICE u32 head(u32 half) const { return first_head + quad() + 8 * half; }
    DEVICE u64 start(u32 half) const { return (u64(index) * p.heads + head(half)) * WIDTH; }

    DEVICE const u8* locate(u32 key) const {
        if (key >= window()) {
            const u32 place = key - window();
            return p.pool.row(row.slot, p.selected ? p.selected[u64(index) * p.keep + place] : place);
        }
        const int back = window() - 1 - key - ahead();
        return back <= int(row.before) ? p.fresh + u64(index - back) * ROW_BYTES
                                       : p.ring.row(row.slot, row.position - back);
    }
    DEVICE u32 offset(u32 piece) const { return piece * 16; }
    DEVICE uint4 key(const u8* staged, u32 col) const { return decode<Stored>(staged, col); }
    DEVICE uint4 value(const u8* staged, u32 col) const { return key(staged, col); }

    // A query's norm goes into its scale, so only its rotated values are rounded again.
    DEVICE void load(Queries& queries) const {
        Four squares[1] = {};
        UNROLL
        for (u32 i = 0; i < 2 * STEPS; i++) {
            const u32 step = i / 2, half = i % 2;
            Eight values =
                unpack(head(half) < p.heads ? ::load<uint4>(p.queries + start(half) + col_of(step)) : uint4{});
            squares[0][i % 4] += values.squares();
            p.rope.apply(values, col_of(step), WIDTH, row.position);
            queries.values[step][half] = pack(values);
        }
        sum_over_warps(squares);
        UNROLL
        for (u32 half = 0; half < 2; half++) {
            const float mean = warp_reduce<4>(squares[0][half] + squares[0][2 + half], Add()) / WIDTH;
            queries.scale[half] = GAIN<Stored> * LOG2_E * rsqrtf((mean + p.eps) * WIDTH);
            queries.visible[half] = keys();
        }
    }

    DEVICE void finish(const Attended& state) const {
        UNROLL
        for (u32 half = 0; half < 2; half++) {
            if (head(half) >= p.heads) continue;
            const float sink = exp2_fast(p.sinks[head(half)] * LOG2_E - state.top[half]);
            const float factor = GAIN<Stored> / (state.total[half] + sink);
            UNROLL
            for (u32 step = 0; step < STEPS; step++) {
                Eight values = state.values(step, half, factor);
                p.rope.apply(values, col_of(step), WIDTH, row.position, -1.0f);
                store(p.out + start(half) + col_of(step), pack(values));
            }
        }
    }
};

KERNEL(sparse_attention, Params) {
    static_assert(WIDTH == WARPS * STEPS * STEP, "every warp has whole steps");
    const u32 sets = ceil_div(p.heads, 16), units = p.batch.live() * sets;
    for (u32 unit = blockIdx.x; unit < units; unit += gridDim.x) {
        const Problem problem = {p, unit / sets, unit % sets * 16, p.batch.row(unit / sets)};
        Attended state;
        if (attend(state, problem, problem.keys(), p.splitting)) problem.finish(state);
        if (!WALK) break;
    }
}
