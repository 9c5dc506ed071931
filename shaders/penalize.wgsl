// `ops::Penalize`: the launch strides over the edits.

struct Edit { output: u32, token: u32, repetition: f32, add: f32 }
struct Edits { @size(16) count: u32, list: array<Edit> }

var<storage, read> edits: Edits;
var<storage, read_write> logits: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < edits.count; i += groups.x * THREADS) {
        let edit = edits.list[i];
        let at = edit.output * params.width + edit.token;
        let z = logits[at];
        logits[at] = select(z * edit.repetition, z / edit.repetition, z > 0.0) + edit.add;
    }
}
