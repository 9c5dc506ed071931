// Issues nothing but tensor-core MMAs, to measure the peak rate that the GEMMs could reach.
#include "tensor_core.cuh"

struct Params {
    // Null. The compiler cannot know that, and so keeps the sums.
    float* out;
    u32 rounds;
};

KERNEL(peak) {
    // Varied bits, since a GPU runs faster on zeros.
    const auto noise = [](u32 seed) { return (threadIdx.x * 32 + seed) * 0x9e3779b9 & 0x80ff80ff | 0x3f003f00; };
    const uint4 rows[2] = {{noise(0), noise(1), noise(2), noise(3)}, {noise(4), noise(5), noise(6), noise(7)}};
    Four sums[8] = {};
    for (u32 round = 0; round < p.rounds; round++) {
        UNROLL
        for (u32 i = 0; i < 8; i++) mma_step(sums[i], rows, {noise(8 + i), noise(16 + i), noise(9 + i), noise(17 + i)});
    }
    UNROLL
    for (u32 i = 0; p.out && i < 8; i++) store_four(p.out + 4 * i, sums[i]);
}
