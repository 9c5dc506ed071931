// `ops::PagedAttention`: attend.wgsl, then merge.wgsl.

#include "include/span.wgsl"

#if stage == "attend"
#include "include/pool_reader.wgsl"
#include "include/attend.wgsl"

fn key_count(row: Row) -> u32 {
    return row.position + 1u;
}

fn key_place(row_index: u32, row: Row, key: u32) -> u32 {
    return pool_start(row.slot, key);
}

#else
#include "include/merge.wgsl"

// There is no attention sink, so its logit is too low to have any weight.
fn sink(head: u32) -> f32 {
    return -1e38;
}

fn finish(values: vec4f, quad: u32, row: u32) -> vec4f {
    return values;
}
#endif
