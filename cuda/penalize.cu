// Applies repetition penalties and logit biases. Threads stride over the edits.
#include "common.cuh"

struct Edit {
    u32 output, token;
    float repetition, add;
};

struct Edits {
    u32 count, unused[3];
    Edit at[1];
};

struct Params {
    float* logits;
    const Edits* edits;
    u32 width;
};

KERNEL(penalize) {
    const Edit* edits = p.edits->at;
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < p.edits->count; i += gridDim.x * THREADS) {
        const Edit edit = edits[i];
        float& z = p.logits[u64(edit.output) * p.width + edit.token];
        z = (z > 0.0f ? z / edit.repetition : z * edit.repetition) + edit.add;
    }
}
