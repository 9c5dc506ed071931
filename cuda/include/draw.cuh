// The records of src/ops/sample.rs and src/ops/batch.rs that several kernels use.
#pragma once
#include "common.cuh"

struct Draw {
    float temperature;
    u32 top_k;
    float top_p, min_p;
    u32 seed[2], target, top_logprobs, opens;
};

struct Pick {
    u32 token;
    float logprob;
    u32 non_finite;
};

struct Cursor {
    u32 position, row, tokens[16];
};
