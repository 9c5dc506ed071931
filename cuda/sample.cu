// A block for each output picks its token, by rejection and without a sort.
#include "draw.cuh"
#include "select.cuh"

struct Alternative {
    u32 token;
    float logprob;
};

struct Params {
    Batch batch;
    const float* logits;
    const Draw* draws;
    Pick* picks;
    Alternative* alternatives;
    u32 width;
};

constexpr u32 NO_TARGET = 0xffffffff;

DEVICE u32 scramble(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

DEVICE uint2 noise_key(const Draw& draw, u32 position) {
    const u32 first = scramble(draw.seed[0] ^ scramble(position + 0x9e3779b9));
    return {first, scramble((draw.seed[1] + first) ^ position)};
}

DEVICE float uniform(uint2 key, u32 token) {
    return fminf((float(scramble(scramble(token ^ key.x) + key.y)) + 0.5f) / 4294967296.0f, 0.99999994f);
}

// It is below `-log(v)`.
DEVICE float gumbel(float v) {
    const float series = v * (1.0f + v * (0.5f + v * (1.0f / 3.0f + v * 0.25f)));
    return -logf(v < 0.03125f ? series : -logf(1.0f - v));
}

struct Logits {
    const float* z;
    u32 width;

    // Calls `visit(token, logit)` for this thread's tokens, with many loads in flight.
    template <class Visit> DEVICE void each(Visit visit) const {
        constexpr u32 LOADS = 12;
        UNROLL_BY(1)
        for (u32 first = threadIdx.x; first < width; first += LOADS * THREADS) {
            float loaded[LOADS];
            UNROLL
            for (u32 i = 0; i < LOADS; i++) loaded[i] = z[min(first + i * THREADS, width - 1)];
            UNROLL
            for (u32 i = 0; i < LOADS; i++) {
                if (first + i * THREADS < width) visit(first + i * THREADS, loaded[i]);
            }
        }
    }
};

// The tokens whose logit is above some floor.
struct Survey {
    u32 count;
    float weight;
    // The one that wins with noise added.
    u32 winner;
};

// The floor is below `highest`, which is the logit of `top`.
DEVICE Survey survey(const Logits& logits, float floor, u32 top, float highest, float temperature, uint2 key) {
    u32 count = 0;
    float weight = 0.0f;
    const float to_base_2 = LOG2_E / temperature, top_score = gumbel(uniform(key, top));
    u64 best = contender(top_score, top);
    // A token can beat the best so far only if its `uniform` is below its weight times this, which
    // spares most tokens their logarithms.
    const auto allowance_for = [](float score) { return 1.001f * __expf(-score); };
    float allowance = allowance_for(top_score);
    logits.each([&](u32 token, float z) {
        if (z <= floor) return;
        const float own_weight = exp2_fast((z - highest) * to_base_2), v = uniform(key, token);
        count++;
        weight += own_weight;
        if (v > own_weight * allowance) return;
        const float score = (z - highest) / temperature + gumbel(v);
        best = max(best, contender(score, token));
        allowance = fminf(allowance, allowance_for(score));
    });
    return {block_reduce(count, Add()), block_reduce(weight, Add()), contender_index(block_reduce(best, Max()))};
}

DEVICE u32 draw_token(const Logits& logits, const Draw& draw, u32 top, uint2 key) {
    const bool filtered = draw.top_k < logits.width || draw.top_p < 1.0f || draw.min_p > 0.0f;
    const float highest = logits.z[top];
    // The first survey is of all tokens. Each later one is of those above the last one's winner.
    float floor = -infinity(), whole_weight;
    UNROLL_BY(1)
    for (u32 token = NO_TARGET;;) {
        const Survey higher = survey(logits, floor, top, highest, draw.temperature, key);
        if (token == NO_TARGET) {
            whole_weight = higher.weight;
        } else {
            const bool in_nucleus = draw.top_p >= 1.0f || higher.weight < draw.top_p * whole_weight;
            if (in_nucleus && higher.count < draw.top_k && expf((floor - highest) / draw.temperature) >= draw.min_p)
                return token;
        }
        token = higher.winner;
        floor = logits.z[token];
        if (!filtered || floor >= highest) return token;
    }
}

template <class Logprob>
DEVICE void report_alternatives(Alternative* out, const Logits& logits, u32 count, Logprob logprob) {
    __shared__ u32 winners[ALTERNATIVES];
    select_best(winners, logits.z, logits.width, count);
    if (threadIdx.x >= count) return;
    const auto standing = [&](u32 token) { return contender(logits.z[token], token); };
    const u32 token = winners[threadIdx.x];
    u32 place = 0;
    for (u32 other = 0; other < count; other++) place += standing(winners[other]) > standing(token);
    out[place] = {token, logprob(token)};
}

KERNEL(sample, Params) {
    const u32 output = blockIdx.x;
    if (output >= p.batch.live(OVER_OUTPUTS)) return;
    const Logits logits = {p.logits + u64(output) * p.width, p.width};
    const Draw& draw = p.draws[output];

    u64 best = 0;
    bool non_finite = false;
    logits.each([&](u32 token, float z) {
        best = max(best, contender(z, token));
        non_finite |= !isfinite(z);
    });
    if (__syncthreads_or(non_finite)) {
        if (threadIdx.x == 0) p.picks[output] = {0, 0.0f, 1};
        return;
    }
    u32 token = contender_index(block_reduce(best, Max()));
    const float highest = logits.z[token];
    float total = 0.0f;
    logits.each([&](u32, float z) { total += __expf(z - highest); });
    const float log_total = logf(block_reduce(total, Add()));
    const auto logprob = [&](u32 of) { return logits.z[of] - highest - log_total; };

    if (draw.target != NO_TARGET) {
        token = min(draw.target, p.width - 1);
    } else if (draw.temperature > 0.0f) {
        token = draw_token(logits, draw, token, noise_key(draw, p.batch.row(p.batch.output_row(output)).position));
    }
    if (threadIdx.x == 0) p.picks[output] = {token, logprob(token), 0};
    const u32 wanted = min(draw.top_logprobs, min(ALTERNATIVES, p.width));
    if (wanted > 0) report_alternatives(p.alternatives + output * ALTERNATIVES, logits, wanted, logprob);
}
