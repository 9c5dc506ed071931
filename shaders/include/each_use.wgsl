// All of `ops::Moe` for a few rows, in two launches. Rows that so seldom share an expert gain
// nothing from being grouped. A row has `params.uses` uses of an expert: the shared one is the last.
//
//   hidden   `group` is a use, a band and a row. Half the slices take the gates and half the ups.
//            The hidden values are multiplied by the use's weight
//   down     `group.y` is a band and `group.z` a row. The slices divide the blocks of all its uses

#include "include/batch.wgsl"
#include "include/multiply.wgsl"

const ITEMS = {{2 if stage == "hidden" else 1}}u * LANES;
#include "include/slices.wgsl"

var<storage, read_write> out: array<vec4f>;

#if ROUTED
var<storage, read> chosen: array<u32>;

fn expert_of(row: u32, i: u32) -> u32 {
    return min(chosen[row * (params.uses - 1u) + i], params.experts - 1u);
}
#endif

// The product with the matrix of this kind that use `i` means.
#for kind in (["gate", "up"] if stage == "hidden" else ["down"])
fn {{kind}}_times(group: vec3u, i: u32, lane: u32, first: u32, step: u32, input: u32) -> vec4f {
    let inputs = Inputs(input * params.blocks * BLOCK_QUADS);
    #if ROUTED
    if i + 1u < params.uses {
        let band = expert_of(group.z, i) * params.shared_{{kind}}_bands + group.y;
        return routed_{{kind}}_times(band, lane, first, step, inputs)[0];
    }
    #endif
    return shared_{{kind}}_times(group.y, lane, first, step, inputs)[0];
}
#endfor

#if stage == "hidden"
    #if ROUTED
var<storage, read> logits: array<f32>;

var<workgroup> affinities: array<f32, MAX_EXPERTS_PER_TOKEN>;
    #endif

fn use_weight(i: u32) -> f32 {
    #if ROUTED
    if i + 1u < params.uses {
        var total = 0.0;
        for (var other = 0u; other + 1u < params.uses; other++) {
            total += affinities[other];
        }
        return affinities[i] * params.scale / (total + 1e-20);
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
    if index + 1u < params.uses {
        affinities[index] = affinity(logits[group.z * params.experts + expert_of(group.z, index)]);
    }
    #endif
    fold_cells(index);
    if index < LANES {
        let hidden = activate(item_total(lane), item_total(LANES + lane), params.limit);
        let band = (group.z * params.uses + group.x) * params.shared_gate_bands + group.y;
        out[band * LANES + lane] = hidden * use_weight(group.x);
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
    for (var item = index / LANES; item < params.uses * params.blocks; item += SLICES) {
        let i = item / params.blocks;
        let input = group.z * params.uses + i;
        total += down_times(group, i, lane, item % params.blocks, params.blocks, input);
    }
    cells[index] = total;
    fold_cells(index);
    if index < LANES {
        out[(group.z * params.shared_down_bands + group.y) * LANES + lane] = item_total(lane);
    }
}
#endif
