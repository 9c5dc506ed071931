// Norms, rotations and cache writes between a V4 layer's projections and its attention.
//
// The grid is (rows, tasks): the query, the key, and each of COMPRESSORS compressors. A thread
// holds four adjacent values of a cache row, in the format Key, Entry0 or Entry1.
#include "cache.cuh"

struct Compressor {
    const float* projected;
    Ring tail;
    const float* bias;
    Norm norm;
    Pool pool;
    u32 ratio, overlap;
};

struct Params {
    Batch batch;
    Rope rope;
    const float* query;
    Norm query_norm;
    bf16* query_out;
    const float* key;
    Norm key_norm;
    u8* fresh;
    Ring ring;
    u32 query_width, retain;
    Compressor compressors[2];
};

DEVICE u32 my_col() { return threadIdx.x * 4; }

DEVICE void normalise_query(const Params& p, u32 index) {
    const u64 start = u64(index) * p.query_width;
    float squares = 0.0f;
    for (u32 col = my_col(); col < p.query_width; col += 4 * THREADS)
        squares += load_four(p.query + start + col).squares();
    const float factor = p.query_norm.factor(block_reduce(squares, Add()), p.query_width);
    for (u32 col = my_col(); col < p.query_width; col += 4 * THREADS)
        store(p.query_out + start + col,
              pack(normalised(load_four(p.query + start + col), factor, load_four(p.query_norm.weight + col))));
}

// `row = store(rope(norm(values), position))`. Threads past the row's width bring zeros.
template <class Format> DEVICE void finish_row(u8* row, Four values, const Norm& norm, const Rope& rope, u32 position) {
    static_assert(Format::WIDTH <= 4 * THREADS && Format::WIDTH % 128 == 0, "whole warps hold a row");
    const float factor = norm.factor(block_reduce(values.squares(), Add()), Format::WIDTH);
    if (my_col() >= Format::WIDTH) return;
    values = normalised(values, factor, load_four(norm.weight + my_col()));
    rope.apply(values, my_col(), Format::WIDTH, position);
    encode<Format>(row, my_col(), values);
}

DEVICE void store_key(const Params& p, u32 index, const Row& row) {
    const Four key = my_col() < Key::WIDTH ? load_four(p.key + u64(index) * Key::WIDTH + my_col()) : Four{};
    finish_row<Key>(p.fresh + u64(index) * Key::BYTES, key, p.key_norm, p.rope, row.position);
    __syncthreads();
    if (p.retain) p.ring.retain(p.fresh, index, row);
}

// This thread's channels of the entry that ends at `row`, by a running softmax.
template <u32 WIDTH> DEVICE Four pool_members(const Compressor& c, u32 index, const Row& row) {
    const u32 halves = 1 + c.overlap, members = min(c.ratio * halves, row.position + 1);
    Four top = {-infinity(), -infinity(), -infinity(), -infinity()}, total = {}, pooled = {};
    UNROLL_BY(4)
    for (u32 member = 0; member < members; member++) {
        const u32 back = members - 1 - member, position = row.position - back;
        const u32 half = c.overlap && back < c.ratio;
        const float* token = back <= row.before ? c.projected + u64(index - back) * halves * 2 * WIDTH
                                                : reinterpret_cast<const float*>(c.tail.row(row.slot, position));
        const Four value = load_four(token + 2 * half * WIDTH + my_col());
        Four gate = load_four(token + (2 * half + 1) * WIDTH + my_col());
        gate.add(1.0f, load_four(c.bias + (position % c.ratio * halves + half) * WIDTH + my_col()));
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            const float higher = fmaxf(top[i], gate[i]), kept = __expf(top[i] - higher),
                        weight = __expf(gate[i] - higher);
            total[i] = fmaf(total[i], kept, weight);
            pooled[i] = fmaf(pooled[i], kept, weight * value[i]);
            top[i] = higher;
        }
    }
    UNROLL
    for (u32 i = 0; i < 4; i++) pooled[i] /= total[i];
    return pooled;
}

template <class Format> DEVICE void compress(const Params& p, const Compressor& c, u32 index, const Row& row) {
    if (p.retain) c.tail.retain(c.projected, index, row);
    if ((row.position + 1) % c.ratio != 0) return;
    const u32 entry = row.position / c.ratio;
    const Four pooled = my_col() < Format::WIDTH ? pool_members<Format::WIDTH>(c, index, row) : Four{};
    finish_row<Format>(c.pool.row(row.slot, entry), pooled, c.norm, p.rope, entry * c.ratio);
}

KERNEL(append, Params) {
    const u32 index = blockIdx.x, task = blockIdx.y;
    if (index >= p.batch.live()) return;
    const Row row = p.batch.row(index);
    if (task == 0) normalise_query(p, index);
    if (task == 1) store_key(p, index, row);
    if (COMPRESSORS > 0 && task == 2) compress<Entry0>(p, p.compressors[0], index, row);
    if (COMPRESSORS > 1 && task == 3) compress<Entry1>(p, p.compressors[1], index, row);
}
