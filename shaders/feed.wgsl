// `ops::Feed`: an invocation for each row.

#set writes_batch = true
#include "include/batch.wgsl"
#include "include/cursor.wgsl"

var<storage, read> cursors: array<Cursor>;

const FROM_CURSOR = 1u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= live(OVER_ROWS) {
        return;
    }
    let row = load_row(id.x);
    if row.continued != 0u {
        // A negative shift wraps around.
        batch[row_word(id.x) + 1u] = cursors[row.slot].position + row.before + params.shift;
    }
    if row.continued == FROM_CURSOR {
        batch[row_word(id.x)] = cursors[row.slot].tokens[params.first_token + row.before];
    }
}
