// `ops::Accept`: an invocation for each output.

#include "include/batch.wgsl"
#include "include/draw.wgsl"

var<storage, read> picks: array<Pick>;
var<storage, read_write> cursors: array<vec2u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= live(OVER_OUTPUTS) || draws[id.x].opens == 0u {
        return;
    }
    let first = source_row(OVER_OUTPUTS, id.x);
    let drafts = load_row(first).after;
    var accepted = 0u;
    for (; accepted < drafts; accepted++) {
        if picks[id.x + accepted].token != load_row(first + accepted + 1u).token {
            break;
        }
    }
    let last = load_row(first + accepted);
    cursors[last.slot] = vec2u(picks[id.x + accepted].token, last.position + 1u);
}
