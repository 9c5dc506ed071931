// A warp for each row chooses its experts. A `moe` that follows at once does this itself instead.
#include "routing.cuh"

KERNEL(route, Router) {
    const u32 row = blockIdx.x * WARPS + warp();
    if (row < p.batch.live()) p.record(row, p.choose(row));
}
