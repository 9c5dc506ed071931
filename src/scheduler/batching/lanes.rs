//! How prompts share a step's rows. Chunked prefill follows these rules, and admission predicts
//! by them.
//!
//! Prompts stand in one line, by priority and then by arrival, so a prompt's wait is known when it
//! is admitted. One that is far shorter than a prompt before it may pass instead, in a lane that
//! has half of each step. The lane narrows when a prompt in the line would otherwise wait longer
//! than the budget, and it never closes.

/// A prompt passes those that have at least this many times its own rows left.
pub const PASSING_RATIO: u32 = 4;
/// The passing lane has one row in this many.
pub const WIDE_LANE: u32 = 2;
pub const NARROW_LANE: u32 = 8;

/// Whether a prompt of `rows` passes, if the longest before it has `longest_ahead` left.
pub fn passes(rows: u32, longest_ahead: u32) -> bool {
    rows <= longest_ahead / PASSING_RATIO
}
