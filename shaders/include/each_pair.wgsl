// All of `ops::Moe` for a few rows, in two launches. So few rows seldom share an expert, and gain
// nothing from being grouped by expert. A row has `params.row_pairs` token-expert pairs:
// `params.per_token` with routed experts, then one with the shared expert if there is one. Each
// matrix has `params.bands` bands.
//
//   hidden   `group` is a pair, a band and a row. Half the slices take the gates and half the ups.
//            The hidden values are multiplied by the pair's weight
//   down     `group.y` is a band and `group.z` a row. The slices divide the blocks of all its pairs

#include "include/batch.wgsl"
#include "include/multiply.wgsl"

const ITEMS = {{2 if stage == "hidden" else 1}}u * LANES;
#include "include/slices.wgsl"

var<storage, read_write> out: array<vec4f>;

#if ROUTED
var<storage, read> chosen: array<u32>;

fn expert_of(row: u32, i: u32) -> u32 {
    return min(chosen[row * params.per_token + i], params.experts - 1u);
}
#endif

// Multiplies an input by this kind of matrix of the expert in the row's pair `i`.
#for kind in (["gate", "up"] if stage == "hidden" else ["down"])
fn {{kind}}_times(group: vec3u, i: u32, lane: u32, first: u32, step: u32, input: u32) -> vec4f {
    let inputs = Inputs(input * params.blocks * BLOCK_QUADS);
    #if ROUTED and SHARED
    if i == params.per_token {
        return shared_{{kind}}_times(group.y, lane, first, step, inputs)[0];
    }
    #endif
    #if ROUTED
    let band = expert_of(group.z, i) * params.bands + group.y;
    return routed_{{kind}}_times(band, lane, first, step, inputs)[0];
    #else
    return shared_{{kind}}_times(group.y, lane, first, step, inputs)[0];
    #endif
}
#endfor

#if stage == "hidden"
    #if ROUTED
#include "include/scoring.wgsl"

var<workgroup> shares: array<f32, MAX_EXPERTS_PER_TOKEN>;
    #endif

fn pair_weight(row: u32, i: u32) -> f32 {
    #if ROUTED
    if i < params.per_token {
        var total = 0.0;
        for (var other = 0u; other < params.per_token; other++) {
            total += shares[other];
        }
        return shares[i] * weight_factor(row, total);
    }
    #endif
    return 1.0;
}

@compute @workgroup_size(LANES * SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    if group.z >= live(OVER_ROWS) {
        return;
    }
    const HALF = SLICES / 2u;
    let lane = index % LANES;
    let slice = index / LANES % HALF;
    if index < HALF * LANES {
        cells[slice * ITEMS + lane] = gate_times(group, group.x, lane, slice, HALF, group.z);
    } else {
        cells[slice * ITEMS + LANES + lane] = up_times(group, group.x, lane, slice, HALF, group.z);
    }
    #if ROUTED
    if index < params.per_token {
        shares[index] = share(group.z, expert_of(group.z, index), top_logit(group.z));
    }
    #endif
    fold_cells(index);
    if index < LANES {
        let hidden = activate(item_total(lane), item_total(LANES + lane), params.limit);
        let band = (group.z * params.row_pairs + group.x) * params.bands + group.y;
        out[band * LANES + lane] = hidden * pair_weight(group.z, group.x);
    }
}

#else
@compute @workgroup_size(LANES * SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    if group.z >= live(OVER_ROWS) {
        return;
    }
    let lane = index % LANES;
    var total = vec4f();
    for (var item = index / LANES; item < params.row_pairs * params.blocks; item += SLICES) {
        let i = item / params.blocks;
        let input = group.z * params.row_pairs + i;
        total += down_times(group, i, lane, item % params.blocks, params.blocks, input);
    }
    cells[index] = total;
    fold_cells(index);
    if index < LANES {
        out[(group.z * params.bands + group.y) * LANES + lane] = item_total(lane);
    }
}
#endif
