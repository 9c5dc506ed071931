// `ops::Propose`: an invocation for each row.

#include "include/batch.wgsl"
#include "include/cursor.wgsl"

// Three words, of which the first is the token.
alias Guess = array<u32, 3>;

var<storage, read> step_batch: array<u32>;
var<storage, read> guesses: array<Guess>;
var<storage, read_write> cursors: array<Cursor>;
var<storage, read_write> picks: array<Guess>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let rows = live(OVER_ROWS);
    if id.x >= rows {
        return;
    }
    cursors[load_row(id.x).slot].tokens[1u + params.number] = guesses[id.x][0];
    picks[step_batch[OVER_OUTPUTS] + params.number * rows + id.x] = guesses[id.x];
}
