// `ops::Sample`: a workgroup for each output, which makes a few passes over its logits.

#include "include/batch.wgsl"
#include "include/draw.wgsl"
#include "include/workgroup.wgsl"
#include "include/rank.wgsl"

struct Alternative { token: u32, logprob: f32 }

// As bits, since a compiler may assume that floats are finite.
var<storage, read> logits: array<u32>;
var<storage, read_write> picks: array<Pick>;
var<storage, read_write> alternatives: array<Alternative>;

const EXPONENT = 0x7f800000u;

fn logit(output: u32, token: u32) -> f32 {
    return bitcast<f32>(logits[output * params.width + token]);
}

fn scramble(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * 0x7feb352du;
    x = (x ^ (x >> 15u)) * 0x846ca68bu;
    return x ^ (x >> 16u);
}

fn noise_key(seed: array<u32, 2>, position: u32) -> vec2u {
    let first = scramble(seed[0] ^ scramble(position + 0x9e3779b9u));
    return vec2u(first, scramble((seed[1] + first) ^ position));
}

fn gumbel(key: vec2u, token: u32) -> f32 {
    let bits = scramble(scramble(token ^ key.x) + key.y);
    let v = min((f32(bits) + 0.5) / 4294967296.0, 0.99999994);
    let series = v * (1.0 + v * (0.5 + v * (1.0 / 3.0 + v * 0.25)));
    return -log(select(-log(1.0 - v), series, v < 0.03125));
}

fn any_non_finite(thread: Thread, output: u32) -> bool {
    var exponent = 0u;
    for (var token = thread.index; token < params.width; token += THREADS) {
        exponent = max(exponent, logits[output * params.width + token] & EXPONENT);
    }
    return workgroup_max(thread, exponent) == EXPONENT;
}

fn best_after(thread: Thread, output: u32, last: Ranked) -> Ranked {
    var best = BELOW_ALL;
    for (var token = thread.index; token < params.width; token += THREADS) {
        let own = ranked(logit(output, token), token);
        if precedes(last, own) {
            best = better(best, own);
        }
    }
    return workgroup_best(thread, best);
}

// The tokens whose logits rank above some floor, and the best of them once noise is added.
struct Above { count: f32, weight: f32, winner: u32 }

fn survey(thread: Thread, output: u32, top: f32, key: vec2u, lowest: u32) -> Above {
    var sums = vec4f();
    var best = BELOW_ALL;
    for (var token = thread.index; token < params.width; token += THREADS) {
        let z = logit(output, token);
        if ranked(z, token).rank > lowest {
            let s = (z - top) / draws[output].temperature;
            sums += vec4f(1.0, exp(s), 0.0, 0.0);
            best = better(best, ranked(s + gumbel(key, token), token));
        }
    }
    let totals = workgroup_sums(thread, sums);
    return Above(totals.x, totals.y, workgroup_best(thread, best).index);
}

fn draw_token(thread: Thread, output: u32, top: f32) -> u32 {
    let draw = draws[output];
    let key = noise_key(draw.seed, load_row(source_row(OVER_OUTPUTS, output)).position);
    let everything = survey(thread, output, top, key, 0u);
    var token = everything.winner;
    let filtered = draw.top_k < params.width || draw.top_p < 1.0 || draw.min_p > 0.0;
    // Each round raises the token's logit, so this ends.
    while filtered {
        let z = logit(output, token);
        let above = survey(thread, output, top, key, ranked(z, token).rank);
        let kept = exp((z - top) / draw.temperature) >= draw.min_p
            && u32(above.count) < draw.top_k
            && (draw.top_p >= 1.0 || above.weight < draw.top_p * everything.weight);
        if kept || above.count == 0.0 {
            break;
        }
        token = above.winner;
    }
    return token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let output = group.x;
    if output >= live(OVER_OUTPUTS) {
        return;
    }
    if any_non_finite(thread, output) {
        if thread.index == 0u {
            picks[output] = Pick(0u, 0.0, 1u);
        }
        return;
    }
    var best = best_after(thread, output, ABOVE_ALL);
    let top = logit(output, best.index);
    var weight = 0.0;
    for (var token = thread.index; token < params.width; token += THREADS) {
        weight += exp(logit(output, token) - top);
    }
    let log_total = log(workgroup_sums(thread, vec4f(weight)).x);

    let draw = draws[output];
    var token = best.index;
    if draw.known_token != NO_TARGET {
        token = draw.known_token;
    } else if draw.temperature > 0.0 {
        token = draw_token(thread, output, top);
    }
    if thread.index == 0u {
        picks[output] = Pick(token, logit(output, token) - top - log_total, 0u);
    }
    for (var i = 0u; i < min(draw.top_logprobs, ALTERNATIVES); i++) {
        if i > 0u {
            best = best_after(thread, output, best);
        }
        if thread.index == 0u {
            let logprob = logit(output, best.index) - top - log_total;
            alternatives[output * ALTERNATIVES + i] = Alternative(best.index, logprob);
        }
    }
}
