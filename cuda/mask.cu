// Applies token bitmasks to the logits. The grid is (slices of the vocabulary, masks), and strides
// over both.
#include "common.cuh"

struct Params {
    float* logits;
    const u32* masks;
    u32 width;
    float barred;
};

KERNEL(mask) {
    for (u32 index = blockIdx.y; index < p.masks[0]; index += gridDim.y) {
        const u32* mask = p.masks + 1 + u64(index) * (1 + ceil_div(p.width, 32));
        float* logits = p.logits + u64(mask[0]) * p.width;
        for (u32 token = blockIdx.x * THREADS + threadIdx.x; token < p.width; token += gridDim.x * THREADS) {
            if (!(mask[1 + token / 32] >> token % 32 & 1)) logits[token] = p.barred;
        }
    }
}
