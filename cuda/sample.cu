// Samples each output's token with Gumbel-max. Top-k, top-p and min-p are applied by rejection, so
// nothing is sorted.
//
// The grid is (outputs, slices of the vocabulary). Each block summarises its slice, and the last
// one to finish joins the summaries. It reads the logits again only to apply a filter or to find
// the top logprobs.
#include "draw.cuh"
#include "select.cuh"

struct Alternative {
    u32 token;
    float logprob;
};

// The summary of a run of logits. The sums are relative to the logit of `top`.
struct Summary {
    u32 top, non_finite;
    float total;
    // If a token is drawn: the sum at its temperature, and the token that wins with noise added.
    float weight;
    u32 winner;
};

struct Params {
    Batch batch;
    const float* logits;
    const Draw* draws;
    Pick* picks;
    Alternative* alternatives;
    // `[output, slice]`.
    Summary* summaries;
    u32* counters;
    u32 width;
};

constexpr u32 NO_TARGET = 0xffffffff, SLICE_TOKENS = HELD * THREADS;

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

// Gumbel noise from a uniform `v`. The result is always below `-log(v)`, which `survey` relies on.
DEVICE float gumbel(float v) {
    const float series = v * (1.0f + v * (0.5f + v * (1.0f / 3.0f + v * 0.25f)));
    return -logf(v < 0.03125f ? series : -logf(1.0f - v));
}

// The tokens `start..end` of an output.
struct Logits {
    const float* z;
    u32 start, end;

    // Calls `visit(token, logit)` for this thread's tokens, with many loads in flight.
    template <class Visit> DEVICE void each(Visit visit) const {
        UNROLL_BY(1)
        for (u32 first = start + threadIdx.x; first < end; first += SLICE_TOKENS) {
            float loaded[HELD];
            UNROLL
            for (u32 i = 0; i < HELD; i++) loaded[i] = z[min(first + i * THREADS, end - 1)];
            UNROLL
            for (u32 i = 0; i < HELD; i++) {
                if (first + i * THREADS < end) visit(first + i * THREADS, loaded[i]);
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

DEVICE bool is_drawn(const Draw& draw) { return draw.target == NO_TARGET && draw.temperature > 0.0f; }

DEVICE Summary summarise(const Logits& logits, const Draw& draw, uint2 key) {
    u64 best = 0;
    bool non_finite = false;
    logits.each([&](u32 token, float z) {
        best = max(best, contender(z, token));
        non_finite |= !isfinite(z);
    });
    if (__syncthreads_or(non_finite)) return {0, 1};
    const u32 top = contender_index(block_reduce(best, Max()));
    const float highest = logits.z[top];
    float total = 0.0f;
    logits.each([&](u32, float z) { total += __expf(z - highest); });
    const Survey all = is_drawn(draw) ? survey(logits, -infinity(), top, highest, draw.temperature, key) : Survey{};
    return {top, 0, block_reduce(total, Add()), all.weight, all.winner};
}

// The summary of a whole output. A thread takes each slice's, and the others repeat the last with no weight.
DEVICE Summary join(const Summary* slices, const float* z, const Draw& draw, uint2 key) {
    const Summary& stored = slices[min(threadIdx.x, gridDim.y - 1)];
    const Summary own = {load_fresh<u32>(&stored.top), load_fresh<u32>(&stored.non_finite),
                         load_fresh<float>(&stored.total), load_fresh<float>(&stored.weight),
                         load_fresh<u32>(&stored.winner)};
    if (__syncthreads_or(own.non_finite)) return {0, 1};
    Summary whole = {contender_index(block_reduce(contender(z[own.top], own.top), Max()))};
    const float highest = z[whole.top], below = threadIdx.x < gridDim.y ? z[own.top] - highest : -infinity();
    whole.total = block_reduce(own.total * __expf(below), Add());
    if (!is_drawn(draw)) return whole;
    whole.weight = block_reduce(own.weight * __expf(below / draw.temperature), Add());
    const float score = (z[own.winner] - highest) / draw.temperature + gumbel(uniform(key, own.winner));
    whole.winner = contender_index(block_reduce(contender(score, own.winner), Max()));
    return whole;
}

// The winner of all tokens, or if a filter refuses it, the winner of those above it, and so on.
DEVICE u32 draw_token(const Logits& logits, const Draw& draw, const Summary& whole, uint2 key) {
    const bool filtered = draw.top_k < logits.end || draw.top_p < 1.0f || draw.min_p > 0.0f;
    const float highest = logits.z[whole.top];
    UNROLL_BY(1)
    for (u32 token = whole.winner;;) {
        const float floor = logits.z[token];
        if (!filtered || floor >= highest) return token;
        const Survey higher = survey(logits, floor, whole.top, highest, draw.temperature, key);
        const bool in_nucleus = draw.top_p >= 1.0f || higher.weight < draw.top_p * whole.weight;
        if (in_nucleus && higher.count < draw.top_k && expf((floor - highest) / draw.temperature) >= draw.min_p)
            return token;
        token = higher.winner;
    }
}

template <class Logprob>
DEVICE void report_alternatives(Alternative* out, const Logits& logits, u32 count, Logprob logprob) {
    __shared__ u32 winners[ALTERNATIVES];
    select_best(winners, logits.z, logits.end, count);
    if (threadIdx.x >= count) return;
    const auto standing = [&](u32 token) { return contender(logits.z[token], token); };
    const u32 token = winners[threadIdx.x];
    u32 place = 0;
    for (u32 other = 0; other < count; other++) place += standing(winners[other]) > standing(token);
    out[place] = {token, logprob(token)};
}

KERNEL(sample) {
    const u32 output = blockIdx.x;
    if (output >= p.batch.live(OVER_OUTPUTS)) return;
    const Logits logits = {p.logits + u64(output) * p.width, 0, p.width};
    const Draw& draw = p.draws[output];
    const uint2 key = noise_key(draw, p.batch.row(p.batch.output_row(output)).position);

    const u32 start = blockIdx.y * SLICE_TOKENS;
    const Summary own = summarise({logits.z, start, min(start + SLICE_TOKENS, p.width)}, draw, key);
    Summary* slices = p.summaries + output * gridDim.y;
    if (threadIdx.x == 0) slices[blockIdx.y] = own;
    if (!last_block(p.counters + output, gridDim.y)) return;
    const Summary whole = join(slices, logits.z, draw, key);
    if (whole.non_finite) {
        if (threadIdx.x == 0) p.picks[output] = {0, 0.0f, 1};
        return;
    }
    const float highest = logits.z[whole.top], log_total = logf(whole.total);
    const auto logprob = [&](u32 of) { return logits.z[of] - highest - log_total; };

    u32 token = draw.target == NO_TARGET ? whole.top : min(draw.target, p.width - 1);
    if (is_drawn(draw)) token = draw_token(logits, draw, whole, key);
    if (threadIdx.x == 0) p.picks[output] = {token, logprob(token), 0};
    const u32 wanted = min(draw.top_logprobs, min(ALTERNATIVES, p.width));
    if (wanted > 0) report_alternatives(p.alternatives + output * ALTERNATIVES, logits, wanted, logprob);
}
