// The tensor-core MMA, and the asynchronous copies that feed it.
//
// A dot product is the same for any order of the columns, so every kernel uses the order that is
// easiest to load. A *step* is 32 columns. Lane `4 * quad + member` holds columns
// `8 * member ..+ 8` of row `quad` of either operand, which is one 16-byte load from a row-major
// matrix.
#pragma once
#include "number.cuh"

constexpr u32 STEP = 32;

DEVICE u32 quad() { return lane() / 4; }
DEVICE u32 member() { return lane() % 4; }

DEVICE void mma(Four& sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Adds one step of the products of 16 rows `a` (two for each quad) with 8 rows `b`:
// `sums[2 * half + i]` is this quad's `a[half]` times row `2 * member + i` of `b`.
DEVICE void mma_step(Four& sums, const uint4 (&a)[2], uint4 b) {
    mma(sums, a[0].x, a[1].x, a[0].y, a[1].y, b.x, b.y);
    mma(sums, a[0].z, a[1].z, a[0].w, a[1].w, b.z, b.w);
}

// Transposes the 8 x 8 matrix of which each lane holds a pair.
DEVICE u32 transpose(u32 pair) {
    u32 result;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
    return result;
}

// Where 16-byte piece `piece` of a row lies in shared memory, if rows are a multiple of 128 bytes.
// The two rows that a quarter of a warp reads together then use different banks.
DEVICE u32 swizzled(u32 row, u32 piece) { return (piece ^ row % 2 * 4) * 16; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 16 bytes from global memory to a shared address, if it is `wanted`.
DEVICE void copy_async_if(bool wanted, u32 to, const void* from) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
                 "l"(from), "r"(u32(wanted))
                 : "memory");
}
// As `copy_async_if`, but one that is not wanted writes zeros.
DEVICE void copy_or_zero_async(bool wanted, u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most PENDING of this thread's committed groups are unfinished.
template <u32 PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
