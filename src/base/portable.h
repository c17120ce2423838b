#pragma once

// Marks a function that both the host and GPU kernels call.
#ifdef __CUDACC__
#define LANNER_PORTABLE __host__ __device__ inline
#else
#define LANNER_PORTABLE inline
#endif
