// A warp for each row chooses its experts. If `moe` is the next op, it does the routing itself and
// this kernel is not launched.
#include "routing.cuh"

struct Params {
    Router router;
};

KERNEL(route) {
    const u32 row = blockIdx.x * WARPS + warp();
    if (row < p.router.batch.live()) p.router.record(row, p.router.choose(row));
}
