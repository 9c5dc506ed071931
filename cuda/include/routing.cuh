// What `route` and `moe` agree on.
#pragma once
#include "common.cuh"

DEVICE float affinity(float logit) { return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit))); }
