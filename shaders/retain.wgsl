// `ops::Retain`, a launch for each ring: an invocation for each 16 bytes.

#include "include/batch.wgsl"
#include "include/ring.wgsl"

var<storage, read> source: array<vec4u>;
var<storage, read_write> ring: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.ring_vectors || id.y >= live(OVER_ROWS) {
        return;
    }
    let row = load_row(id.y);
    if row.after < params.ring_rows {
        ring[ring_start(row.slot, row.position) + id.x] = source[id.y * params.ring_vectors + id.x];
    }
}
