// `ops::Accept`: an invocation for each output.

#include "include/batch.wgsl"
#include "include/cursor.wgsl"
#include "include/draw.wgsl"

var<storage, read_write> picks: array<Pick>;
var<storage, read_write> cursors: array<Cursor>;

const REJECTED = 0xffffffffu;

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
    cursors[last.slot].position = last.position + 1u;
    cursors[last.slot].row = first + accepted;
    cursors[last.slot].tokens[0] = picks[id.x + accepted].token;
    if accepted < drafts {
        picks[id.x + accepted + 1u].token = REJECTED;
    }
}
