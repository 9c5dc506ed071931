// Copies the step's rows into their rings. The grid is (rows, copies).
#include "cache.cuh"

struct Params {
    Batch batch;
    struct {
        const void* from;
        Ring ring;
    } copies[COPIES];
};

KERNEL(retain, Params) {
    const auto& copy = p.copies[blockIdx.y];
    if (blockIdx.x >= p.batch.live()) return;
    const Row row = p.batch.row(blockIdx.x);
    await_inputs();
    copy.ring.retain(copy.from, blockIdx.x, row);
}
