// The routed part of `ops::Moe`. A route is one use of an expert by one row of the span:
// number `row * per_token + i`.
//
//   group     one workgroup lists the routes by expert, and cuts each expert's list into tiles
//   experts   the product for each tile, so that weights are read once for all of a tile's routes
//   combine   an invocation for each four values adds a row's routes, in order, and then the
//             shared expert's result if `out` holds one
//
// A step of few rows on a GPU takes the stages of each_use.wgsl instead.
//
// The order of an expert's routes varies from run to run. No result depends on it.

#if stage in ["hidden", "down"]
#include "include/each_use.wgsl"

#elif stage == "group"
#include "include/span.wgsl"

var<storage, read> chosen: array<u32>;
var<storage, read_write> routes: array<u32>;
// Each is a matrix, its first route's place in `routes`, and a count: 0 for a spare tile.
var<storage, read_write> tiles: array<vec4u>;

// First how many routes each expert has, then where its next one goes.
var<workgroup> counters: array<atomic<u32>, EXPERTS>;
var<workgroup> routes_taken: atomic<u32>;
var<workgroup> tiles_taken: atomic<u32>;

fn expert_of(route: u32) -> u32 {
    return min(chosen[params.first_row * params.per_token + route], EXPERTS - 1u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32) {
    let count = live_in_span(OVER_ROWS) * params.per_token;
    for (var expert = index; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counters[expert], 0u);
    }
    if index == 0u {
        atomicStore(&routes_taken, 0u);
        atomicStore(&tiles_taken, 0u);
    }
    workgroupBarrier();
    for (var route = index; route < count; route += THREADS) {
        atomicAdd(&counters[expert_of(route)], 1u);
    }
    workgroupBarrier();
    for (var expert = index; expert < EXPERTS; expert += THREADS) {
        let own = atomicLoad(&counters[expert]);
        let first = atomicAdd(&routes_taken, own);
        atomicStore(&counters[expert], first);
        var tile = atomicAdd(&tiles_taken, (own + params.tile_routes - 1u) / params.tile_routes);
        for (var done = 0u; done < own; done += params.tile_routes) {
            tiles[tile] = vec4u(expert, first + done, min(own - done, params.tile_routes), 0u);
            tile++;
        }
    }
    workgroupBarrier();
    for (var route = index; route < count; route += THREADS) {
        routes[atomicAdd(&counters[expert_of(route)], 1u)] = route;
    }
    for (var tile = atomicLoad(&tiles_taken) + index; tile < params.tiles; tile += THREADS) {
        tiles[tile] = vec4u();
    }
}

#elif stage == "experts"
#include "include/product.wgsl"

var<storage, read> routes: array<u32>;
var<storage, read> tiles: array<vec4u>;

fn tile_at(index: u32) -> Tile {
    let tile = tiles[index];
    return Tile(tile.x, tile.y, tile.z);
}

fn input_row(input: u32) -> u32 {
    return params.first_input + routes[input] / params.routes_per_input;
}

fn output_row(input: u32) -> u32 {
    return routes[input];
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
