// `ops::Scoring`. A chosen expert's weight is `share(..) * weight_factor(..)`.
// Needs math.wgsl, and `expert_of(row, i)` for each of a row's `params.per_token` choices.

var<storage, read> logits: array<f32>;

fn logit_of(row: u32, expert: u32) -> f32 {
    return logits[row * params.experts + expert];
}

// What a softmax subtracts from each logit.
fn top_logit(row: u32) -> f32 {
    var top = -3e38;
#if scoring == "Softmax"
    for (var expert = 0u; expert < params.experts; expert++) {
        top = max(top, logit_of(row, expert));
    }
#elif scoring == "SoftmaxOfChosen"
    for (var i = 0u; i < params.per_token; i++) {
        top = max(top, logit_of(row, expert_of(row, i)));
    }
#endif
    return top;
}

fn share(row: u32, expert: u32, top: f32) -> f32 {
#if scoring == "SqrtSoftplus"
    return affinity(logit_of(row, expert));
#else
    return exp(logit_of(row, expert) - top);
#endif
}

// `chosen_total` is the sum of the chosen experts' shares.
fn weight_factor(row: u32, chosen_total: f32) -> f32 {
#if scoring == "Softmax"
    let top = top_logit(row);
    var total = 0.0;
    for (var expert = 0u; expert < params.experts; expert++) {
        total += share(row, expert, top);
    }
    return params.scale / total;
#else
    return params.scale / (chosen_total + 1e-20);
#endif
}
