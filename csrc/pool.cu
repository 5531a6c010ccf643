// The C ABI of stochastic pooling. kernels/pool.py documents each operation, and checks and
// allocates its tensors: nothing here allocates or synchronises, so every call can be captured.
//
// Every argument is a pointer or an int64_t, tensors are contiguous, and the result is a cudaError_t.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "backward.cuh"
#include "forward.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Calls `run` with a value of the call's element type. `DTYPES` in kernels/extension.py has the order.
template <class Run>
cudaError_t with_type(const Call& call, Run run) {
  switch (call.dtype) {
    case 0: return run(float{});
    case 1: return run(__nv_bfloat16{});
    case 2: return run(__half{});
    default: return cudaErrorInvalidValue;
  }
}

// Also passes the widest pack that `tensor` allows. Outputs are fresh, and so always aligned.
template <class Run>
cudaError_t with_type_and_width(const Call& call, const void* tensor, Run run) {
  return with_type(call, [&](auto type) {
    const bool packs = call.features % 4 == 0 && uintptr_t(tensor) % (4 * sizeof type) == 0;
    return packs ? run(type, std::integral_constant<int, 4>{})
                 : run(type, std::integral_constant<int, 1>{});
  });
}

EXPORT int carnet_sample(const Call* call, const void* theta, const Noise* noise, int64_t splits,
                         Draw* scratch, void* core, float* score, int* picks) {
  return with_type_and_width(*call, theta, [&](auto type, auto width) {
    using T = decltype(type);
    return pool<decltype(width)::value>(*call, Sampling{*noise}, (const T*)theta, splits, scratch,
                                        Pooled<T>{(T*)core, score, picks});
  });
}

EXPORT int carnet_expect(const Call* call, const void* theta, int64_t splits, Softmax* scratch,
                         void* core, float* score) {
  return with_type_and_width(*call, theta, [&](auto type, auto width) {
    using T = decltype(type);
    return pool<decltype(width)::value>(*call, Expecting{}, (const T*)theta, splits, scratch,
                                        Pooled<T>{(T*)core, score, nullptr});
  });
}

EXPORT int carnet_sample_backward(const Call* call, const void* d_core, const int* picks,
                                  void* d_theta) {
  return with_type_and_width(*call, d_theta, [&](auto type, auto width) {
    using T = decltype(type);
    using Kernel = Fill<SampleGradient<T>, T, decltype(width)::value>;
    return launch(*call, Kernel(*call, {(const T*)d_core, picks}, nullptr, (T*)d_theta));
  });
}

EXPORT int carnet_expect_backward(const Call* call, const void* d_core, const void* theta,
                                  const float* core, const float* score, void* d_theta) {
  return with_type_and_width(*call, theta, [&](auto type, auto width) {
    using T = decltype(type);
    using Kernel = Fill<ExpectGradient<T>, T, decltype(width)::value>;
    const ExpectGradient<T> rule{(const T*)d_core, core, score};
    return launch(*call, Kernel(*call, rule, (const T*)theta, (T*)d_theta));
  });
}

// The generator's own output, to compare with kernels/noise.py: uniforms as float, bits as int.
template <class T>
struct RawNoise {
  Noise noise;

  template <int Width>
  PORTABLE auto writer(const Share& share, int64_t) const {
    const Generator<Width> generator(noise, share.sample, share.feature);
    return [generator](int64_t channel, int i, T) {
      const uint32_t bits = generator.bits(channel, i);
      return std::is_same<T, float>::value ? T(uniform(bits)) : T(bits);
    };
  }
};

EXPORT int carnet_noise(const Call* call, const Noise* noise, int* bits, float* uniforms) {
  const auto error = launch(*call, Fill<RawNoise<int>, int, 1>(*call, {*noise}, nullptr, bits));
  if (error != cudaSuccess) return error;
  return launch(*call, Fill<RawNoise<float>, float, 1>(*call, {*noise}, nullptr, uniforms));
}

// Fails where the driver is too old for this build, or the build has no code for the card.
EXPORT int carnet_probe(int64_t device) {
  cudaFuncAttributes attributes;
  if (cudaSetDevice(int(device)) == cudaSuccess) {
    cudaFuncGetAttributes(&attributes, on_card<Fill<SampleGradient<float>, float, 1>>);
  }
  return cudaGetLastError();
}

EXPORT const char* carnet_describe(int64_t error) { return cudaGetErrorString(cudaError_t(error)); }
