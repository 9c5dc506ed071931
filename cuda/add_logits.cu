// Adds a drafter's block logits to the logits, with a thread for each. The grid is (slices of the
// vocabulary, outputs).
#include "common.cuh"

struct Params {
    Batch batch;
    float* logits;
    const float* block;
    u32 width, block_rows, row;
};

KERNEL(add_logits) {
    const u32 token = blockIdx.x * THREADS + threadIdx.x, output = blockIdx.y;
    if (token >= p.width || output >= p.batch.live(OVER_OUTPUTS)) return;
    p.logits[u64(output) * p.width + token] += p.block[u64(output * p.block_rows + p.row) * p.width + token];
}
