// The routed part of `ops::Moe`. A token-expert *pair* is one use of an expert by one row of the
// span, and has the number `row * per_token + i`.
//
//   group     one workgroup lists the pairs by expert, and cuts each expert's list into tiles
//   experts   the GEMM for each tile, so that weights are read once for all of a tile's pairs
//   combine   an invocation for each four values adds a row's pairs, in order, and then the
//             shared expert's result if `out` holds one
//
// A step of few rows on a GPU takes the stages of each_pair.wgsl instead.
//
// The order of an expert's pairs varies from run to run. No result depends on it.

#if stage in ["hidden", "down"]
#include "include/each_pair.wgsl"

#elif stage == "group"
#include "include/span.wgsl"

var<storage, read> chosen: array<u32>;
var<storage, read_write> pairs: array<u32>;
// Each expert tile is an expert, its first pair's place in `pairs`, and a count, which is 0 for a
// spare tile.
var<storage, read_write> tiles: array<vec4u>;

// First how many pairs each expert has, then where its next one goes.
var<workgroup> counters: array<atomic<u32>, EXPERTS>;
var<workgroup> pairs_taken: atomic<u32>;
var<workgroup> tiles_taken: atomic<u32>;

fn expert_of(pair: u32) -> u32 {
    return min(chosen[params.first_row * params.per_token + pair], EXPERTS - 1u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32) {
    let count = live_in_span(OVER_ROWS) * params.per_token;
    for (var expert = index; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counters[expert], 0u);
    }
    if index == 0u {
        atomicStore(&pairs_taken, 0u);
        atomicStore(&tiles_taken, 0u);
    }
    workgroupBarrier();
    for (var pair = index; pair < count; pair += THREADS) {
        atomicAdd(&counters[expert_of(pair)], 1u);
    }
    workgroupBarrier();
    for (var expert = index; expert < EXPERTS; expert += THREADS) {
        let own = atomicLoad(&counters[expert]);
        let first = atomicAdd(&pairs_taken, own);
        atomicStore(&counters[expert], first);
        var tile = atomicAdd(&tiles_taken, (own + params.tile_pairs - 1u) / params.tile_pairs);
        for (var done = 0u; done < own; done += params.tile_pairs) {
            tiles[tile] = vec4u(expert, first + done, min(own - done, params.tile_pairs), 0u);
            tile++;
        }
    }
    workgroupBarrier();
    for (var pair = index; pair < count; pair += THREADS) {
        pairs[atomicAdd(&counters[expert_of(pair)], 1u)] = pair;
    }
    for (var tile = atomicLoad(&tiles_taken) + index; tile < params.tiles; tile += THREADS) {
        tiles[tile] = vec4u();
    }
}

#elif stage == "experts"
#include "include/gemm.wgsl"

var<storage, read> pairs: array<u32>;
var<storage, read> tiles: array<vec4u>;

fn tile_at(index: u32) -> Tile {
    let tile = tiles[index];
    return Tile(tile.x, tile.y, tile.z);
}

fn input_row(input: u32) -> u32 {
    return params.first_input + pairs[input] / params.pairs_per_input;
}

fn output_row(input: u32) -> u32 {
    return pairs[input];
}

#else
#include "include/math.wgsl"
#include "include/scoring.wgsl"
#include "include/span.wgsl"

var<storage, read> chosen: array<u32>;
var<storage, read> results: array<vec4f>;
var<storage, read_write> out: array<vec4f>;

fn expert_of(row: u32, i: u32) -> u32 {
    return min(chosen[row * params.per_token + i], params.experts - 1u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.quads || id.y >= live_in_span(OVER_ROWS) {
        return;
    }
    let row = params.first_row + id.y;
    let top = top_logit(row);
    var total = 0.0;
    var sum = vec4f();
    for (var i = 0u; i < params.per_token; i++) {
        let weight = share(row, expert_of(row, i), top);
        total += weight;
        sum += weight * results[(id.y * params.per_token + i) * params.quads + id.x];
    }
    out[row * params.quads + id.x] {{"+=" if SHARED else "="}} sum * weight_factor(row, total);
}
#endif
