//! Routing and the mixture of experts.

use std::cmp::Reverse;

use super::matrix::Weights;
use super::memory::{Memory, row_of};
use super::simd::add_scaled;
use crate::ops::{FeedForward, Moe, Over, Route, RouteBy, Routed, score_rank};

/// `sqrt(softplus(logit))`.
fn affinity(logit: f32) -> f32 {
    if logit > 20.0 { logit } else { logit.exp().ln_1p() }.sqrt()
}

pub fn route(op: &Route, memory: &Memory) {
    let rows = memory.rows(&op.batch);
    let logits = memory.load(&op.logits, rows.len());
    let mut chosen = memory.write::<u32>(op.chosen);
    for ((index, row), chosen) in
        rows.iter().enumerate().zip(chosen.chunks_mut(op.per_token as usize))
    {
        match op.by {
            RouteBy::Token { table } => {
                chosen.copy_from_slice(row_of(
                    &memory.read(table),
                    op.per_token,
                    row.token as usize,
                ));
            }
            RouteBy::Score { bias } => {
                let (logits, bias) =
                    (row_of(&logits, op.logits.width, index), memory.read::<f32>(bias));
                let mut experts: Vec<_> = (0..op.logits.width).collect();
                let score = |expert: usize| affinity(logits[expert]) + bias[expert];
                experts.sort_by_cached_key(|&expert| Reverse(score_rank(score(expert as usize))));
                chosen.copy_from_slice(&experts[..chosen.len()]);
            }
        }
    }
}

pub fn moe(op: &Moe, memory: &Memory, weights: &Weights) {
    let rows = memory.live(&op.batch, Over::Rows);
    let x = memory.view(&op.x, rows);
    memory.fill(&op.out, rows, |out| {
        feed_forward(&op.shared, 0, &x, op.limit, weights, out);
        if let Some(routed) = &op.routed {
            add_scaled(out, 1.0, &mix_routed(op, routed, &x, memory, weights));
        }
    });
}

fn mix_routed(
    op: &Moe,
    routed: &Routed,
    x: &[f32],
    memory: &Memory,
    weights: &Weights,
) -> Vec<f32> {
    let (hidden, per_token) = (op.x.width, routed.per_token as usize);
    let rows = x.len() / hidden as usize;
    let chosen = &memory.read::<u32>(routed.chosen)[..rows * per_token];

    // A route is one of a row's choices. Each expert runs once, on all the routes that lead to it.
    let mut routes: Vec<_> = (0..chosen.len()).collect();
    routes.sort_by_key(|&route| chosen[route]);
    let mut results = vec![Vec::new(); chosen.len()];
    for routes in routes.chunk_by(|&a, &b| chosen[a] == chosen[b]) {
        let inputs: Vec<_> =
            routes.iter().map(|route| row_of(x, hidden, route / per_token)).collect();
        let (expert, mut out) = (chosen[routes[0]], vec![0.0; routes.len() * hidden as usize]);
        feed_forward(&routed.experts, expert, &inputs.concat(), op.limit, weights, &mut out);
        for (&route, result) in routes.iter().zip(out.chunks(hidden as usize)) {
            results[route] = result.to_vec();
        }
    }

    let (logits, mut out) = (memory.load(&routed.logits, rows), vec![0.0; x.len()]);
    for (row, out) in out.chunks_mut(hidden as usize).enumerate() {
        let logits = row_of(&logits, routed.logits.width, row);
        let shares =
            row_of(chosen, routed.per_token, row).iter().map(|&e| affinity(logits[e as usize]));
        let total = shares.clone().sum::<f32>() + 1e-20;
        for (share, result) in shares.zip(row_of(&results, routed.per_token, row)) {
            add_scaled(out, routed.scale * share / total, result);
        }
    }
    out
}

fn feed_forward(
    block: &FeedForward,
    index: u32,
    x: &[f32],
    limit: f32,
    weights: &Weights,
    out: &mut [f32],
) {
    let inner = block.gate.shape;
    let mut hidden = vec![0.0; x.len() / inner.cols as usize * inner.rows as usize];
    weights.multiply((block.gate, index), x, None, &mut hidden);
    weights.multiply((block.up, index), x, Some(limit), &mut hidden);
    weights.multiply((block.down, index), &hidden, None, out);
}
