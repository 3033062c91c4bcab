#pragma once

#define FP8OPT_API __attribute__((visibility("default")))

// Marks a function that runs on the CPU and, when nvcc compiles it, on the GPU.
#ifdef __CUDACC__
#define FP8OPT_HOST_DEVICE __host__ __device__
#else
#define FP8OPT_HOST_DEVICE
#endif
