// `ops::AddNorm`: a workgroup for each result. `out` holds the sum until its norm is known.

#include "include/batch.wgsl"
#include "include/workgroup.wgsl"

var<storage, read_write> residual: array<vec4f>;
var<storage, read> branch: array<vec4f>;
var<storage, read> norm: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    if group.x >= live(params.over) {
        return;
    }
    let source = source_row(params.over, group.x) * params.quads;
    let result = group.x * params.quads;
    var squares = 0.0;
    for (var quad = thread.index; quad < params.quads; quad += THREADS) {
        var sum = branch[source + quad] * params.branch_scale;
        if params.first == 0u {
            sum += residual[source + quad];
        }
        if params.over == OVER_ROWS {
            residual[source + quad] = sum;
        }
        out[result + quad] = sum;
        squares += dot(sum, sum);
    }
    let scale = inverse_rms(thread, squares, params.quads * 4u, params.norm_eps);
    for (var quad = thread.index; quad < params.quads; quad += THREADS) {
        out[result + quad] *= scale * norm[quad];
    }
}
