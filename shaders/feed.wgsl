// `ops::Feed`: an invocation for each row.

#set writes_batch = true
#include "include/batch.wgsl"

// A token and a position.
var<storage, read> cursors: array<vec2u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= live(OVER_ROWS) {
        return;
    }
    let row = load_row(id.x);
    if row.continued != 0u {
        let cursor = cursors[row.slot];
        batch[row_word(id.x)] = select(row.token, cursor.x, row.before == 0u);
        batch[row_word(id.x) + 1u] = cursor.y + row.before;
    }
}
