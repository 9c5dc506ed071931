// `ops::Route`: a workgroup for each row. Each pick is the best expert after the one before it.

#include "include/batch.wgsl"
#include "include/workgroup.wgsl"

var<storage, read_write> chosen: array<u32>;

#if stage == "token"
var<storage, read> table: array<u32>;

fn choose(thread: Thread, row: u32) {
    for (var i = thread.index; i < params.per_token; i += THREADS) {
        chosen[row * params.per_token + i] = table[load_row(row).token * params.per_token + i];
    }
}
#else
#include "include/math.wgsl"
#include "include/rank.wgsl"

var<storage, read> logits: array<f32>;
    #if stage == "score"
var<storage, read> bias: array<f32>;
    #endif

fn choose(thread: Thread, row: u32) {
    var last = ABOVE_ALL;
    for (var i = 0u; i < params.per_token; i++) {
        var best = BELOW_ALL;
        for (var expert = thread.index; expert < params.experts; expert += THREADS) {
            let logit = logits[row * params.experts + expert];
            let own = ranked({{"affinity(logit) + bias[expert]" if stage == "score" else "logit"}}, expert);
            if precedes(last, own) {
                best = better(best, own);
            }
        }
        last = workgroup_best(thread, best);
        if thread.index == 0u {
            chosen[row * params.per_token + i] = min(last.index, params.experts - 1u);
        }
    }
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    if group.x < live(OVER_ROWS) {
        choose(thread, group.x);
    }
}
