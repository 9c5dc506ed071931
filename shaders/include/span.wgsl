// A launch may cover only a span of the step's rows, so that its scratch memory stays bounded.

#include "include/batch.wgsl"

// How many of the span's rows are live. The span starts at row `params.first_row`.
fn live_in_span(over: u32) -> u32 {
    return min(max(live(over), params.first_row) - params.first_row, params.span_rows);
}
