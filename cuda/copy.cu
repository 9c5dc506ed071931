// `Backend::copy`: each block copies one span of a list.
#include "common.cuh"

struct Span {
    const uint4* from;
    uint4* to;
    u64 bytes;
};

struct Params {
    const Span* spans;
};

KERNEL(copy) {
    const Span span = p.spans[blockIdx.x];
    const uint4* __restrict__ from = span.from;
    uint4* __restrict__ to = span.to;
    UNROLL_BY(4)
    for (u32 i = threadIdx.x; i < u32(span.bytes / 16); i += THREADS) to[i] = __ldg(from + i);
}
