// Accepts drafts. One thread takes each sequence's first sampled output, and moves the slot's
// cursor past the rows whose drafts equal the samples.
#include "draw.cuh"

struct Params {
    Batch batch;
    const Draw* draws;
    Pick* picks;
    Cursor* cursors;
};

constexpr u32 REJECTED = 0xffffffff;

KERNEL(accept) {
    u32 output = blockIdx.x * THREADS + threadIdx.x;
    if (output >= p.batch.live(OVER_OUTPUTS) || !p.draws[output].opens) return;
    const Row* row = &p.batch.row(p.batch.output_row(output));
    while (row->after > 0 && p.picks[output].token == row[1].token) row++, output++;
    Cursor& cursor = p.cursors[row->slot];
    cursor.position = row->position + 1;
    cursor.row = row - &p.batch.row(0);
    cursor.tokens[0] = p.picks[output].token;
    if (row->after > 0) p.picks[output + 1].token = REJECTED;
}
