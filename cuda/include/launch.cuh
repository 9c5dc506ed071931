// How a kernel is entered, and how its start overlaps the kernels before it.
//
// With programmatic dependent launch (PDL), the host may mark a kernel as *early* (`Start` in
// src/backend/cuda/kernel.rs). Its blocks then begin while earlier kernels still run, which hides
// the launch and lets them fetch their weights. Until a thread has called `await_inputs`, it may
// write no global memory, and may read only what no early kernel writes: weights, the batch, page
// tables and angles.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using bf16 = unsigned short;

#define DEVICE __device__ __forceinline__

// Lets the next kernel's blocks begin, once every block of this one has said so.
DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when all earlier kernels have ended.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    release_next();
}

// Every kernel's second argument.
struct Pacing {
    // Null, unless a profile wants the time at which the last block ended.
    u64* ended;
    // If set, the next kernel may begin as soon as this one has begun. Otherwise it begins once
    // this one has its inputs.
    u32 leads;

    DEVICE void begin() const {
        if (leads) release_next();
    }

    DEVICE void end() const {
        if (threadIdx.x != 0) return;
        // The next kernel waits only for this one, so this one must not end before the earlier ones.
        if ((blockIdx.x | blockIdx.y | blockIdx.z) == 0) await_inputs();
        if (!ended) return;
        u64 nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
        atomicMax(ended, nanoseconds);
    }
};

// Opens a kernel, whose arguments are the fields of its file's `struct Params`, as `p`.
#define KERNEL(name)                                                                       \
    static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays Params out differently"); \
    DEVICE void run_##name(const Params& p);                                               \
    extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)                 \
        name(const __grid_constant__ Params p, const Pacing pacing) {                      \
        pacing.begin();                                                                    \
        run_##name(p);                                                                     \
        pacing.end();                                                                      \
    }                                                                                      \
    DEVICE void run_##name(const Params& p)
