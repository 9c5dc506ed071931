// `ops::AddLogits`: an invocation for each logit.

#include "include/batch.wgsl"

var<storage, read> addends: array<f32>;
var<storage, read_write> logits: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.width || id.y >= live(OVER_OUTPUTS) {
        return;
    }
    let row = id.y * params.block_rows + params.row;
    logits[id.y * params.width + id.x] += addends[row * params.width + id.x];
}
