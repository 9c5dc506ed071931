// Stores each row's draft token in its slot's cursor, and after the step's picks for the host to
// read. A thread takes each row.
#include "draw.cuh"

struct Params {
    Batch batch, step;
    const Pick* guesses;
    Cursor* cursors;
    Pick* picks;
    u32 number;
};

KERNEL(propose) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, rows = p.batch.live();
    if (index >= rows) return;
    const Pick guess = p.guesses[index];
    p.cursors[p.batch.row(index).slot].tokens[1 + p.number] = guess.token;
    p.picks[p.step.live(OVER_OUTPUTS) + p.number * rows + index] = guess;
}
