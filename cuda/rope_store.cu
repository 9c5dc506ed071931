// A block for each row rotates its queries and keys and stores its keys and values, as bf16.
// A thread takes two adjacent values from each half of a head. With QK-norm, NORMED_HEADS is the
// number of query and key heads, and a warp for each finds its norm first.
#include "cache.cuh"

struct Params {
    Batch batch;
    Rope rope;
    Pool pool;
    Norm norm;
    const float* qkv;
    // May be null.
    const float* bias;
    bf16* queries;
    u32 query_heads, kv_heads;
    float query_scale;
};

KERNEL(rope_store) {
    if (blockIdx.x >= p.batch.live()) return;
    const Row row = p.batch.row(blockIdx.x);
    const u32 half = p.rope.pairs, query_width = p.query_heads * 2 * half;
    const u32 rotated_heads = p.query_heads + p.kv_heads, heads = rotated_heads + p.kv_heads;
    const float* qkv = p.qkv + u64(blockIdx.x) * heads * 2 * half;
    bf16* stored = reinterpret_cast<bf16*>(p.pool.row(row.slot, row.position));
    const auto biased = [&](u32 col) {
        const float2 value = load<float2>(qkv + col), bias = p.bias ? load<float2>(p.bias + col) : float2{};
        return float2{value.x + bias.x, value.y + bias.y};
    };
    await_inputs();
    __shared__ float norm_factors[greater(NORMED_HEADS, 1)];
    if constexpr (NORMED_HEADS > 0) {
        for (u32 head = warp(); head < NORMED_HEADS; head += WARPS) {
            float squares = 0.0f;
            for (u32 col = 2 * lane(); col < 2 * half; col += 2 * 32) {
                const float2 value = biased(head * 2 * half + col);
                squares = fmaf(value.x, value.x, fmaf(value.y, value.y, squares));
            }
            squares = warp_reduce(squares, Add());
            if (lane() == 0) norm_factors[head] = p.norm.factor(squares, 2 * half);
        }
        __syncthreads();
    }
    const auto scaled = [&](float2 value, u32 head, u32 within) {
        const bool is_query = head < p.query_heads;
        const float scale = is_query ? p.query_scale : 1.0f;
        if constexpr (NORMED_HEADS > 0) {
            const float2 weight = load<float2>(p.norm.weight + (is_query ? 0 : 2 * half) + within);
            value = {value.x * norm_factors[head] * weight.x, value.y * norm_factors[head] * weight.y};
        }
        return float2{value.x * scale, value.y * scale};
    };
    for (u32 i = 2 * threadIdx.x; i < heads * half; i += 2 * THREADS) {
        const u32 head = i / half, pair = i % half, col = head * 2 * half + pair;
        float2 a = biased(col), b = biased(col + half);
        if (head < rotated_heads) {
            a = scaled(a, head, pair), b = scaled(b, head, pair + half);
            const Four by = p.rope.angles(row.position, pair);
            Rope::turn(a.x, b.x, by[0], by[1]);
            Rope::turn(a.y, b.y, by[2], by[3]);
        }
        bf16* to =
            head < p.query_heads ? p.queries + u64(blockIdx.x) * query_width + col : stored + (col - query_width);
        store(to, pack(a.x, a.y));
        store(to + half, pack(b.x, b.y));
    }
}
