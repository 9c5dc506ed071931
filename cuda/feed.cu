// Fills in the position and token of each continued row from its slot's cursor, with a thread for
// each row.
#include "draw.cuh"

struct Params {
    Batch batch;
    const Cursor* cursors;
    u32 first_token;
    int shift;
};

constexpr u32 FROM_CURSOR = 1;

KERNEL(feed) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= p.batch.live()) return;
    Row& row = p.batch.row(index);
    if (!row.continued) return;
    const Cursor& cursor = p.cursors[row.slot];
    row.position = cursor.position + row.before + p.shift;
    if (row.continued == FROM_CURSOR) row.token = cursor.tokens[p.first_token + row.before];
}
