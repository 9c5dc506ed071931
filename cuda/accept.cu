// A thread for each output that opens a run moves its slot's cursor past the accepted rows.
#include "draw.cuh"

struct Params {
    Batch batch;
    const Draw* draws;
    const Pick* picks;
    Cursor* cursors;
};

KERNEL(accept, Params) {
    u32 output = blockIdx.x * THREADS + threadIdx.x;
    if (output >= p.batch.live(OVER_OUTPUTS) || !p.draws[output].opens) return;
    const Row* row = &p.batch.row(p.batch.output_row(output));
    while (row->after > 0 && p.picks[output].token == row[1].token) row++, output++;
    p.cursors[row->slot] = {p.picks[output].token, row->position + 1};
}
