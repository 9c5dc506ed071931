// A block for each result adds the branch to the residual and normalises it.
#include "number.cuh"

struct Params {
    Batch batch;
    Norm norm;
    float* residual;
    const bf16* branch;
    bf16* out;
    u32 width, over, first;
    float branch_scale;
};

KERNEL(add_norm) {
    if (blockIdx.x >= p.batch.live(p.over)) return;
    const u64 start = u64(p.batch.source_row(p.over, blockIdx.x)) * p.width;
    for (u32 col = 4 * threadIdx.x; col < p.width; col += 4 * THREADS) prefetch(p.norm.weight + col);
    await_inputs();
    const auto sum_at = [&](u32 col) {
        Four sum = unpack(load<uint2>(p.branch + start + col));
        sum.scale(p.branch_scale);
        if (!p.first) sum.add(1.0f, load_four(p.residual + start + col));
        return sum;
    };
    float squares = 0.0f;
    for (u32 col = 4 * threadIdx.x; col < p.width; col += 4 * THREADS) squares += sum_at(col).squares();
    const float factor = p.norm.factor(block_reduce(squares, Add()), p.width);
    for (u32 col = 4 * threadIdx.x; col < p.width; col += 4 * THREADS) {
        const Four sum = sum_at(col);
        if (p.over == OVER_ROWS) store_four(p.residual + start + col, sum);
        store(p.out + u64(blockIdx.x) * p.width + col, pack(normalised(sum, factor, load_four(p.norm.weight + col))));
    }
}
