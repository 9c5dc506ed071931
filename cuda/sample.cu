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
// Noise lies between -2.9 and 22.9, so a token this far below the highest never beats it.
constexpr float HOPELESS = -26.0f;

DEVICE u32 scramble(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

DEVICE uint2 noise_key(const Draw& draw, u32 position) {
    const u32 first = scramble(draw.seed[0] ^ scramble(position + 0x9e3779b9));
    return {first, scramble((draw.seed[1] + first) ^ position)};
}

DEVICE float gumbel(uint2 key, u32 token) {
    const float v = fminf((float(scramble(scramble(token ^ key.x) + key.y)) + 0.5f) / 4294967296.0f, 0.99999994f);
    const float series = v * (1.0f + v * (0.5f + v * (1.0f / 3.0f + v * 0.25f)));
    return -logf(v < 0.03125f ? series : -logf(1.0f - v));
}

struct Logits {
    const float* z;
    u32 width;

    // Calls `visit(token, logit)` for this thread's tokens, with LOADS loads in flight.
    template <u32 LOADS, class Visit> DEVICE void each(Visit visit) const {
        UNROLL_BY(LOADS)
        for (u32 token = threadIdx.x; token < width; token += THREADS) visit(token, z[token]);
    }
};

// The tokens whose logit is above some floor.
struct Survey {
    u32 count;
    float weight;
    // The one that wins with noise added.
    u32 winner;
};

DEVICE Survey survey(const Logits& logits, float floor, float highest, float temperature, uint2 key) {
    u32 count = 0;
    float weight = 0.0f;
    u64 best = 0;
    logits.each<2>([&](u32 token, float z) {
        if (z <= floor) return;
        const float s = (z - highest) / temperature;
        count++;
        weight += expf(s);
        if (s > HOPELESS) best = max(best, contender(s + gumbel(key, token), token));
    });
    return {block_reduce(count, Add()), block_reduce(weight, Add()), contender_index(block_reduce(best, Max()))};
}

DEVICE u32 draw_token(const Logits& logits, const Draw& draw, float highest, uint2 key) {
    const bool filtered = draw.top_k < logits.width || draw.top_p < 1.0f || draw.min_p > 0.0f;
    const Survey all = survey(logits, -infinity(), highest, draw.temperature, key);
    u32 token = all.winner;
    while (filtered && logits.z[token] < highest) {
        const float z = logits.z[token];
        const Survey higher = survey(logits, z, highest, draw.temperature, key);
        const bool in_nucleus = draw.top_p >= 1.0f || higher.weight < draw.top_p * all.weight;
        if (in_nucleus && higher.count < draw.top_k && expf((z - highest) / draw.temperature) >= draw.min_p) break;
        token = higher.winner;
    }
    return token;
}

template <class Logprob>
DEVICE void report_alternatives(Alternative* out, const Logits& logits, u32 count, Logprob logprob) {
    __shared__ u64 best[ALTERNATIVES];
    select_best(logits.z, logits.width, count,
                [&](u32 place, u32 token) { best[place] = contender(logits.z[token], token); });
    __syncthreads();
    if (threadIdx.x >= count) return;
    u32 place = 0;
    for (u32 other = 0; other < count; other++) place += best[other] > best[threadIdx.x];
    const u32 token = contender_index(best[threadIdx.x]);
    out[place] = {token, logprob(token)};
}

KERNEL(sample, Params) {
    const u32 output = blockIdx.x;
    if (output >= p.batch.live(OVER_OUTPUTS)) return;
    const Logits logits = {p.logits + u64(output) * p.width, p.width};
    const Draw& draw = p.draws[output];

    u64 best = 0;
    bool non_finite = false;
    logits.each<4>([&](u32 token, float z) {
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
    logits.each<4>([&](u32, float z) { total += __expf(z - highest); });
    const float log_total = logf(block_reduce(total, Add()));
    const auto logprob = [&](u32 of) { return logits.z[of] - highest - log_total; };

    if (draw.target != NO_TARGET) {
        token = min(draw.target, p.width - 1);
    } else if (draw.temperature > 0.0f) {
        token = draw_token(logits, draw, highest, noise_key(draw, p.batch.row(p.batch.output_row(output)).position));
    }
    if (threadIdx.x == 0) p.picks[output] = {token, logprob(token), 0};
    const u32 wanted = min(draw.top_logprobs, min(ALTERNATIVES, p.width));
    if (wanted > 0) report_alternatives(p.alternatives + output * ALTERNATIVES, logits, wanted, logprob);
}
