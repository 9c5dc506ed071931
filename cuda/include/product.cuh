// One block's share of `weights · x`, for `project` and `moe`, in the way that the host chose.
//
//   bool multiply(Sums& sums, const Product& product, row_of, ready)
//
// The whole block calls it, and it is true in the threads that end up with results. Token `i` is
// row `row_of(i)` of `x`. It calls `ready()`, which must await the inputs, once it has asked for
// its first weights and before it reads any token.
#pragma once
#ifdef STREAMED
#include "streamed.cuh"
#elif defined(SCALED)
#include "scaled.cuh"
#else
#include "staged.cuh"
#endif
