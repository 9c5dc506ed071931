// One key against HEADS adjacent queries, so that it is read and widened once for them all.

#include "include/row_reader.wgsl"

var<storage, read> queries: array<vec4f>;

// The key starts at quad `key_quad` of its row, and the queries at quad `query_quad`.
// KEY_PARTS invocations share it, and each takes every KEY_PARTS-th span.
fn key_dots(place: u32, key_quad: u32, query_quad: u32, part: u32) -> array<f32, HEADS> {
    var dots: array<f32, HEADS>;
    for (var span = part; span < HEAD_QUADS / 4u; span += KEY_PARTS) {
        let key = row_span(place, key_quad / 4u + span);
        let at = query_quad + span * 4u;
#for h in range(HEADS)
        dots[{{h}}] += span_dot(key, at + {{h}}u * HEAD_QUADS);
#endfor
    }
    return dots;
}

fn span_dot(key: mat4x4f, at: u32) -> f32 {
    let low = dot(key[0], queries[at]) + dot(key[1], queries[at + 1u]);
    return low + (dot(key[2], queries[at + 2u]) + dot(key[3], queries[at + 3u]));
}
