// A thread for each row completes it from its slot's cursor.
#include "draw.cuh"

struct Params {
    Batch batch;
    const Cursor* cursors;
};

KERNEL(feed, Params) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= p.batch.live()) return;
    Row& row = p.batch.row(index);
    if (!row.continued) return;
    const Cursor cursor = p.cursors[row.slot];
    row.position = cursor.position + row.before;
    if (row.before == 0) row.token = cursor.token;
}
