// Softmax attention over part of a row's keys, for HEADS heads that share them. merge.wgsl joins
// the parts. The includer numbers a row's keys: `key_count` and `key_place`.
//
// `group` is a tile of heads, a split and a row of the span. Keys come in chunks, which are dealt
// out to the splits. For each chunk KEY_PARTS invocations first score each key. Then an invocation
// adds up one quad of the values; where a head has few quads, SHARES invocations share each.

#include "include/key_dots.wgsl"

const THREADS = HEAD_QUADS * SHARES;

// `[rows, heads, splits * SHARES, HEAD_QUADS + 1]`: the weighted values, then the highest score and
// the sum of the weights, which are relative to it.
var<storage, read_write> parts: array<vec4f>;

var<workgroup> places: array<u32, CHUNK>;
// First each part of the chunk's scores. Then, in place of the first part, its weights.
var<workgroup> chunk_weights: array<array<f32, HEADS>, CHUNK * KEY_PARTS>;
var<workgroup> tops: array<f32, HEADS>;
var<workgroup> totals: array<f32, HEADS>;
// What earlier chunks' sums shrink by, now that the highest score may have risen.
var<workgroup> decays: array<f32, HEADS>;

fn weigh_chunk(index: u32, count: u32) {
    workgroupBarrier();
#if KEY_PARTS > 1
    for (var i = index; i < count * HEADS; i += THREADS) {
        var score = 0.0;
        for (var part = 0u; part < KEY_PARTS; part++) {
            score += chunk_weights[part * CHUNK + i / HEADS][i % HEADS];
        }
        chunk_weights[i / HEADS][i % HEADS] = score;
    }
    workgroupBarrier();
#endif
    for (var head = index; head < HEADS; head += THREADS) {
        var top = tops[head];
        for (var key = 0u; key < count; key++) {
            top = max(top, chunk_weights[key][head]);
        }
        decays[head] = exp(tops[head] - top);
        tops[head] = top;
    }
    workgroupBarrier();
    for (var i = index; i < count * HEADS; i += THREADS) {
        let weight = &chunk_weights[i / HEADS][i % HEADS];
        *weight = exp(*weight - tops[i % HEADS]);
    }
    workgroupBarrier();
    for (var head = index; head < HEADS; head += THREADS) {
        var total = 0.0;
        for (var key = 0u; key < count; key++) {
            total += chunk_weights[key][head];
        }
        totals[head] = totals[head] * decays[head] + total;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    if group.z >= live_in_span(OVER_ROWS) {
        return;
    }
    let row_index = params.first_row + group.z;
    let row = load_row(row_index);
    let first_head = group.x * HEADS;
    let query_quad = (row_index * params.heads + first_head) * HEAD_QUADS;
    let key_quad = first_head / params.heads_per_key * HEAD_QUADS;
    let quad = index % HEAD_QUADS;
    let share = index / HEAD_QUADS % SHARES;
    for (var head = index; head < HEADS; head += THREADS) {
        tops[head] = -1e38;
        totals[head] = 0.0;
    }
    var sums: array<vec4f, HEADS>;
    let keys = key_count(row);
    for (var first = group.y * CHUNK; first < keys; first += params.splits * CHUNK) {
        let count = min(keys - first, CHUNK);
        for (var item = index; item < CHUNK * KEY_PARTS && item % CHUNK < count; item += THREADS) {
            let place = key_place(row_index, row, first + item % CHUNK);
            if item < CHUNK {
                places[item] = place;
            }
            let dots = key_dots(place, key_quad, query_quad, item / CHUNK);
#for h in range(HEADS)
            chunk_weights[item][{{h}}] = dots[{{h}}] * params.scale;
#endfor
        }
        weigh_chunk(index, count);
#for h in range(HEADS)
        sums[{{h}}] *= decays[{{h}}];
#endfor
        for (var key = share; key < count; key += SHARES) {
            let value = row_quad(places[key], params.value_quad + key_quad + quad);
#for h in range(HEADS)
            sums[{{h}}] = fma(vec4f(chunk_weights[key][{{h}}]), value, sums[{{h}}]);
#endfor
        }
        workgroupBarrier();
    }
    workgroupBarrier();
    let head_stride = params.splits * SHARES * (HEAD_QUADS + 1u);
    let part = (group.z * params.heads + first_head) * head_stride
        + (group.y * SHARES + share) * (HEAD_QUADS + 1u);
#for h in range(HEADS)
    parts[part + {{h}}u * head_stride + quad] = sums[{{h}}];
#endfor
    for (var head = quad; head < HEADS; head += HEAD_QUADS) {
        // All the shares have the same sum of weights, which must be counted only once.
        let total = select(0.0, totals[head], share == 0u);
        parts[part + head * head_stride + HEAD_QUADS] = vec4f(tops[head], total, 0.0, 0.0);
    }
}
