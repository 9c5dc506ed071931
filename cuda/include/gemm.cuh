// One block's share of the GEMM `weights · x`, for `project` and `moe`, with the main loop that the
// host chose.
//
//   bool multiply(Sums& sums, const Gemm& gemm, row_of, ready)
//
// The whole block calls it, and it returns true in the threads that end up with results. Token `i`
// is row `row_of(i)` of `x`. It calls `ready()`, which must await the inputs, once it has asked for
// its first weights and before it reads any token.
#pragma once
#ifdef STREAMED
#include "streamed.cuh"
#elif defined(SCALED)
#include "scaled.cuh"
#else
#include "staged.cuh"
#endif
