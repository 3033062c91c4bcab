#pragma once

#define FP8OPT_API __attribute__((visibility("default")))

// Marks a function that runs on the CPU and, when nvcc compiles it, on the GPU.
#ifdef __CUDACC__
#define FP8OPT_HOST_DEVICE __host__ __device__
#else
#define FP8OPT_HOST_DEVICE
#endif

// Marks the functions of a rule. They reach vector speed only when inlined into an instruction set's kernel.
#define FP8OPT_INLINE FP8OPT_HOST_DEVICE __attribute__((always_inline)) inline
