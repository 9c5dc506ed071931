// Expert routing: a warp chooses a row's experts, out of EXPERTS, and computes their weights.
// ROUTE_BY selects how they are chosen, and SCORING how they are weighted.
#pragma once
#include "common.cuh"

enum RouteBy : u32 { ROUTED_ALREADY, ROUTE_BY_TOKEN, ROUTE_BY_SCORE, ROUTE_BY_LOGIT };
enum Scoring : u32 { SQRT_SOFTPLUS, SOFTMAX_OF_CHOSEN, SOFTMAX };

DEVICE float affinity(float logit) { return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit))); }

struct Router {
    static constexpr u32 PER_LANE = ceil_div(EXPERTS, 32);

    Batch batch;
    const float* logits;
    // The table of experts by token, or the bits of the f32 biases, as ROUTE_BY says.
    const u32* by;
    u32* chosen;
    u32 per_token;
    float scale;

    DEVICE bool chooses() const { return lane() < per_token; }

    // Finds the best `per_token` experts by repeated arg-max. Lane `i` gets the `i`th best.
    DEVICE u32 best_scores(u32 row) const {
        constexpr bool BIASED = ROUTE_BY == ROUTE_BY_SCORE;
        float biases[PER_LANE];
        const auto expert_of = [](u32 i) { return min(i * 32 + lane(), EXPERTS - 1); };
        UNROLL
        for (u32 i = 0; i < PER_LANE; i++) biases[i] = BIASED ? __uint_as_float(by[expert_of(i)]) : 0.0f;
        await_inputs();
        float own_logits[PER_LANE];
        UNROLL
        for (u32 i = 0; i < PER_LANE; i++) own_logits[i] = logits[row * EXPERTS + expert_of(i)];
        u32 left[PER_LANE], mine = 0;
        UNROLL
        for (u32 i = 0; i < PER_LANE; i++) {
            const float score = BIASED ? affinity(own_logits[i]) + biases[i] : own_logits[i];
            left[i] = i * 32 + lane() < EXPERTS ? score_rank(score) : 0;
        }
        for (u32 place = 0; place < per_token; place++) {
            u32 best = left[0], expert = lane();
            UNROLL
            for (u32 i = 1; i < PER_LANE; i++) {
                if (left[i] > best) best = left[i], expert = i * 32 + lane();
            }
            expert = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? expert : ~0u);
            UNROLL
            for (u32 i = 0; i < PER_LANE; i++) left[i] = expert == i * 32 + lane() ? 0 : left[i];
            if (place == lane()) mine = expert;
        }
        return mine;
    }

    // Awaits the inputs, and gives each lane that `chooses` one of the row's experts.
    DEVICE u32 choose(u32 row) const {
        if constexpr (ROUTE_BY == ROUTE_BY_SCORE || ROUTE_BY == ROUTE_BY_LOGIT)
            return min(best_scores(row), EXPERTS - 1);
        u32 expert = 0;
        if (ROUTE_BY == ROUTE_BY_TOKEN && chooses()) expert = by[batch.row(row).token * per_token + lane()];
        await_inputs();
        if (ROUTE_BY == ROUTED_ALREADY && chooses()) expert = chosen[row * per_token + lane()];
        return min(expert, EXPERTS - 1);
    }

    DEVICE void record(u32 row, u32 expert) const {
        if (ROUTE_BY != ROUTED_ALREADY && chooses()) chosen[row * per_token + lane()] = expert;
    }

    // The weight of this lane's expert; 1 in the lanes that have none.
    DEVICE float weight(u32 row, u32 expert) const {
        const float* all = logits + row * EXPERTS;
        const float logit = chooses() ? all[expert] : -infinity();
        float mine, part;
        if constexpr (SCORING == SQRT_SOFTPLUS) {
            part = mine = chooses() ? affinity(logit) : 0.0f;
        } else if constexpr (SCORING == SOFTMAX_OF_CHOSEN) {
            part = mine = expf(logit - warp_reduce(logit, Max()));
        } else {
            float top = -infinity();
            for (u32 other = lane(); other < EXPERTS; other += 32) top = fmaxf(top, all[other]);
            top = warp_reduce(top, Max());
            mine = expf(logit - top), part = 0.0f;
            for (u32 other = lane(); other < EXPERTS; other += 32) part += expf(all[other] - top);
        }
        const float total = warp_reduce(part, Add());
        return chooses() ? scale * mine / (total + 1e-20f) : 1.0f;
    }
};
