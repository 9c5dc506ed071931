//! The ops that turn logits into tokens.

use bytemuck::{Pod, Zeroable};

use super::{Batch, BufferId, Tensor};
use crate::request::MAX_TOP_LOGPROBS;

/// The logit of a token that a mask forbids. It is finite, so that an infinity always means a
/// fault.
pub const BARRED: f32 = -1e30;
/// In [`Draw::target`], asks for a sample.
pub const NO_TARGET: u32 = u32::MAX;

/// The sampling parameters of one output, as kernels read them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Draw {
    /// 0 is greedy; any other value is at least 1e-6.
    pub temperature: f32,
    /// At least 1.
    pub top_k: u32,
    /// Above 0. From 1 up, it filters nothing.
    pub top_p: f32,
    pub min_p: f32,
    pub seed: [u32; 2],
    /// A known token to report instead of a sample, or [`NO_TARGET`].
    pub target: u32,
    /// How many alternatives to report: at most [`MAX_TOP_LOGPROBS`] and the vocabulary's size.
    pub top_logprobs: u32,
    /// 1 on the first sampled output of a sequence, else 0.
    pub opens: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Pick {
    pub token: u32,
    pub logprob: f32,
    /// 1 if any logit was NaN or infinite. The token and logprob are then 0, and the output's
    /// alternatives are not written.
    pub non_finite: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Alternative {
    pub token: u32,
    pub logprob: f32,
}

/// Picks a token for each output. Logprobs are `z - logsumexp(z)`, without the temperature.
///
/// Greedy takes the highest logit. Otherwise, with `s = (z - max z) / temperature` and
/// `w = exp(s)`, a token is *kept* if it is the highest, or if `w >= min_p` and the tokens with a
/// strictly higher logit number fewer than `top_k` and weigh less than `top_p · Σ w`. The pick is
/// the kept token with the highest `s + gumbel(noise_key(seed, position), token)`, where `position`
/// is that of the output's row. All ties go to the lower token.
///
/// No sort is needed: take the best of all tokens, and while it is not kept, take the best of
/// those with a higher logit than it has.
#[derive(Clone, Debug)]
pub struct Sample {
    pub batch: Batch,
    /// f32, a row for each output; of any width.
    pub logits: Tensor,
    /// A [`Draw`] for each output.
    pub draws: BufferId,
    /// A [`Pick`] for each output.
    pub picks: BufferId,
    /// [`Alternative`]s, `[outputs, Sample::ALTERNATIVES]`: the first `top_logprobs`, best first.
    pub alternatives: BufferId,
}

impl Sample {
    pub const ALTERNATIVES: u32 = MAX_TOP_LOGPROBS;
}

/// A bijection of 32-bit words that spreads every input bit over the result.
fn scramble(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// The key of one position's sampling noise.
pub fn noise_key(seed: [u32; 2], position: u32) -> [u32; 2] {
    let first = scramble(seed[0] ^ scramble(position.wrapping_add(0x9e37_79b9)));
    [first, scramble(seed[1].wrapping_add(first) ^ position)]
}

/// Standard Gumbel noise, `-ln(-ln(1 - v))` for a uniform `v`.
///
/// Winners have a small `v`, where f32 is finest. A series stands in for the inner logarithm
/// there, because a GPU's own has a large relative error near 1.
pub fn gumbel(key: [u32; 2], token: u32) -> f32 {
    let bits = scramble(scramble(token ^ key[0]).wrapping_add(key[1]));
    let v = ((bits as f32 + 0.5) / 4_294_967_296.0).min(0.999_999_94);
    let series = v * (1.0 + v * (0.5 + v * (1.0 / 3.0 + v * 0.25)));
    let exponential = if v < 0.03125 { series } else { -(1.0 - v).ln() };
    -exponential.ln()
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Edit {
    pub output: u32,
    pub token: u32,
    pub repetition: f32,
    pub add: f32,
}

/// For each edit, `z = (if z > 0 { z / repetition } else { z * repetition }) + add`.
#[derive(Clone, Debug)]
pub struct Penalize {
    /// f32.
    pub logits: Tensor,
    /// A u32 count, then from byte 16 that many [`Edit`]s, no two of the same logit.
    pub edits: BufferId,
    pub max_edits: u32,
}

/// Sets every logit whose bit is clear to [`BARRED`].
#[derive(Clone, Debug)]
pub struct Mask {
    /// f32.
    pub logits: Tensor,
    /// u32s: a count, then that many masks. A mask is its output's index, then
    /// `logits.width.div_ceil(32)` words, with token `t` at bit `t % 32` of word `t / 32`.
    pub masks: BufferId,
    pub max_masks: u32,
}
