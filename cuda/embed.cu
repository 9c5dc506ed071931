// A block for each row copies its token's row out of the packed bf16 table.
#include "weights.cuh"

struct Params {
    Batch batch;
    Weights table;
    uint4* out;
    u32 first_token;
};

KERNEL(embed) {
    if (blockIdx.x >= p.batch.live()) return;
    const u32 row = p.batch.row(blockIdx.x).token - p.first_token, pieces = p.table.cols / 8;
    const u8* start = p.table.tile(0, row / TILE_ROWS).slabs + row % 2 * LINE_BYTES + row % TILE_ROWS / 2 * 64;
    for (u32 piece = threadIdx.x; piece < pieces; piece += THREADS) {
        const u8* from = start + piece / 4 * 2 * LINE_BYTES + piece % 4 * 16;
        p.out[u64(blockIdx.x) * pieces + piece] = row < p.table.rows ? load<uint4>(from) : uint4{};
    }
}
