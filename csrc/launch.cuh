// Runs one kernel body on a card or on the host, so that tests without a GPU cover the same code.
//
// A kernel is a struct of its arguments with `blocks()`, a `Shared` type and
// `operator()(block, shared)`. Its body is a sequence of `each_thread` steps.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <cstdint>
#include <cstring>

#define PORTABLE __host__ __device__ __forceinline__

#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL
#endif

constexpr int kThreads = 256;

// What every entry point is told. `_Call` in kernels/extension.py mirrors it.
struct Call {
  cudaStream_t stream;
  int64_t device;  // Negative for the host.
  int64_t dtype;
  int64_t batch, channels, features;
};

struct NothingShared {};

PORTABLE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Runs `step(thread)` for every thread of the block, and waits for them all.
template <class Step>
PORTABLE void each_thread(Step step) {
#ifdef __CUDA_ARCH__
  step(int(threadIdx.x));
  __syncthreads();
#else
  // Backwards, so that code which leans on the natural order fails its tests.
  for (int thread = kThreads - 1; thread >= 0; --thread) step(thread);
#endif
}

template <class Kernel>
__global__ void __launch_bounds__(kThreads) on_card(const Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(blockIdx.x, shared);
}

template <class Kernel>
cudaError_t launch(const Call& call, const Kernel& kernel) {
  const int64_t blocks = kernel.blocks();
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (call.device < 0) {
    for (int64_t block = blocks - 1; block >= 0; --block) {
      typename Kernel::Shared shared;
      std::memset(&shared, 0xff, sizeof shared);  // NaN, wherever a kernel reads before it writes.
      kernel(unsigned(block), shared);
    }
    return cudaSuccess;
  }
  // This library links its own runtime, which on a new thread knows nothing of torch's device.
  if (cudaSetDevice(int(call.device)) == cudaSuccess) {
    on_card<<<unsigned(blocks), kThreads, 0, call.stream>>>(kernel);
  }
  return cudaGetLastError();
}
