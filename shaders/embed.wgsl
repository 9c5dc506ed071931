// `ops::Embed`: an invocation for each four values, and a launch for each shard of the table.

#include "include/batch.wgsl"
#include "include/weights.wgsl"

var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let quads = params.blocks * BLOCK_QUADS;
    if id.x >= quads || id.y >= live(OVER_ROWS) {
        return;
    }
    // Tokens and bands before the first wrap around, and so are out of range too.
    let row = load_row(id.y).token - params.first_token;
    let band = row / BAND_ROWS - params.table_first_band;
    if row >= params.table_rows {
        out[id.y * quads + id.x] = vec4f();
    } else if band < params.table_bands {
        let start = table_start(row % BAND_ROWS / 4u, band * quads);
        out[id.y * quads + id.x] = transpose(table_columns(start, id.x))[row % 4u];
    }
}
