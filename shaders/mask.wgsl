// `ops::Mask`: `id.y` is a mask, and the launch strides over its tokens.

var<storage, read> masks: array<u32>;
var<storage, read_write> logits: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    if id.y >= masks[0] {
        return;
    }
    let start = 1u + id.y * (1u + (params.width + 31u) / 32u);
    for (var token = id.x; token < params.width; token += groups.x * THREADS) {
        if ((masks[start + 1u + token / 32u] >> (token % 32u)) & 1u) == 0u {
            logits[masks[start] * params.width + token] = params.barred;
        }
    }
}
