// The matrix product. An invocation keeps four rows of weights by TOKENS inputs in registers.
//
// A workgroup is LANES by BANDS invocations along the rows, times either TOKEN_THREADS along the
// inputs or SLICES along the columns. `group.x` is a tile of inputs and `group.y` a run of bands.
// The includer says which inputs a tile has: `tile_at`, `input_row` and `output_row`.

#include "include/math.wgsl"
#include "include/weights.wgsl"

var<storage, read> x: array<vec4f>;
var<storage, read_write> out: array<f32>;

// `count` inputs from `first` on, which all meet one matrix of the stack.
struct Tile { matrix: u32, first: u32, count: u32 }

// `inputs` are offsets into `x`. Summing by blocks also keeps the rounding error of long rows low.
fn multiply(band: u32, lane: u32, slice: u32, inputs: array<u32, TOKENS>) -> array<vec4f, TOKENS> {
    var totals: array<vec4f, TOKENS>;
    for (var block = slice; block < params.blocks; block += SLICES) {
        let start = block_start(band, lane, block);
#for t in range(TOKENS)
        var sum{{t}} = vec4f();
#endfor
        for (var quad = 0u; quad < BLOCK_COLS / 4u; quad += UNROLL) {
            let run = start + quad * WEIGHT_BITS / 8u * LANES;
            let at = block * (BLOCK_COLS / 4u) + quad;
#for q in range(UNROLL)
            let columns{{q}} = weight_columns(run, {{q}}u);
    #for t in range(TOKENS)
            sum{{t}} = accumulate(sum{{t}}, columns{{q}}, x[inputs[{{t}}] + at + {{q}}u]);
    #endfor
#endfor
        }
        let scale = block_scales(band, lane, block);
#for t in range(TOKENS)
        totals[{{t}}] = fma(sum{{t}}, scale, totals[{{t}}]);
#endfor
    }
    return totals;
}

fn accumulate(sum: vec4f, columns: mat4x4f, values: vec4f) -> vec4f {
    let half = fma(columns[1], values.yyyy, fma(columns[0], values.xxxx, sum));
    return fma(columns[3], values.wwww, fma(columns[2], values.zzzz, half));
}

// If `params.gated`, `out` holds a feed-forward block's gates, and gets its activations.
fn store(input: u32, row: u32, sums: vec4f) {
    let at = output_row(input) * params.rows + row;
    var values = sums;
    if params.gated != 0u {
        let limit = vec4f(params.limit);
        let gate = min(vec4f(out[at], out[at + 1u], out[at + 2u], out[at + 3u]), limit);
        values = gate * sigmoid(gate) * clamp(sums, -limit, limit);
    }
#for i in range(4)
    if row + {{i}}u < params.rows {
        out[at + {{i}}u] = values[{{i}}];
    }
#endfor
}

#if SLICES > 1
var<workgroup> slice_sums: array<array<vec4f, LANES * TOKENS>, SLICES>;
#endif

@compute @workgroup_size(LANES * BANDS * TOKEN_THREADS * SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let tile = tile_at(group.x);
    let lane = index % LANES;
#if SLICES > 1
    // Nothing that decides a return may depend on the invocation: a barrier follows.
    let own_band = group.y;
    let skipped = 0u;
#else
    let own_band = group.y * BANDS + index / LANES % BANDS;
    let skipped = index / (LANES * BANDS) % TOKEN_THREADS * TOKENS;
#endif
    // A band before the shard wraps around, and so is outside it too.
    let band = tile.matrix * params.matrix_bands + own_band - params.first_band;
    if skipped >= tile.count || own_band >= params.matrix_bands || band >= params.shard_bands {
        return;
    }
    let first = tile.first + skipped;
    let count = min(tile.count - skipped, TOKENS);
    let input_quads = params.blocks * (BLOCK_COLS / 4u);
    let run = own_band / params.run_bands;
    // Registers past the last input repeat it, so that the loop has no branch.
    let inputs = array<u32, TOKENS>(
#for t in range(TOKENS)
        (input_row(first + min({{t}}u, count - 1u)) * params.runs + run) * input_quads,
#endfor
    );
    let row = own_band * BAND_ROWS + lane * 4u;
#if SLICES > 1
    let totals = multiply(band, lane, index / LANES, inputs);
    #for t in range(TOKENS)
    slice_sums[index / LANES][{{t}}u * LANES + lane] = totals[{{t}}];
    #endfor
    workgroupBarrier();
    if index < count * LANES {
        var total = vec4f();
        for (var slice = 0u; slice < SLICES; slice++) {
            total += slice_sums[slice][index];
        }
        store(first + index / LANES, row, total);
    }
#else
    var totals = multiply(band, lane, 0u, inputs);
    for (var t = 0u; t < count; t++) {
        store(first + t, row, totals[t]);
    }
#endif
}
