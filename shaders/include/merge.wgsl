// Joins the parts that attend.wgsl wrote, in order: an invocation for each four values.
// The includer gives each head's `sink` logit, and may change the result in `finish`.

var<storage, read> parts: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = id.x / HEAD_QUADS;
    let quad = id.x % HEAD_QUADS;
    if head >= params.heads || id.y >= live_in_span(OVER_ROWS) {
        return;
    }
    const STRIDE = HEAD_QUADS + 1u;
    let first = (id.y * params.heads + head) * params.parts * STRIDE;
    var top = sink(head);
    for (var part = 0u; part < params.parts; part++) {
        top = max(top, parts[first + part * STRIDE + HEAD_QUADS].x);
    }
    var total = exp(sink(head) - top);
    var sum = vec4f();
    for (var part = 0u; part < params.parts; part++) {
        let summary = parts[first + part * STRIDE + HEAD_QUADS];
        let weight = exp(summary.x - top);
        total += weight * summary.y;
        sum += weight * parts[first + part * STRIDE + quad];
    }
    let row = params.first_row + id.y;
    out[row * params.heads * HEAD_QUADS + id.x] = finish(sum / total, quad, row);
}
