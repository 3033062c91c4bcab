// Room for a struct in shared memory, where no constructor may run by itself.
#pragma once

#include <cstdint>
#include <new>

#include "fp8opt/detail/tensor/cuda/words.h"

namespace fp8opt::detail::gpu {

// Calls body(i) for the share of the numbers below Count that falls to one of Workers.
template <int Count, int Workers, class Body>
FP8OPT_DEVICE void for_each_share(unsigned worker, const Body& body) {
#pragma unroll
  for (int first = 0; first < Count; first += Workers) {
    if (first + Workers <= Count || first + worker < Count) body(first + worker);
  }
}

template <class T>
struct Shared {
  static constexpr int kWords = sizeof(T) / sizeof(std::uint32_t);

  alignas(T) std::uint32_t words[kWords];

  // The whole block takes part, and a barrier has to follow.
  template <int Threads>
  FP8OPT_DEVICE void copy(const T& original) {
    for_each_share<kWords, Threads>(threadIdx.x, [&](unsigned i) {
      words[i] = __ldca(reinterpret_cast<const std::uint32_t*>(&original) + i);
    });
  }

  // The whole block takes part, and one thread calls `maker`.
  template <class Maker>
  FP8OPT_DEVICE const T& make(const Maker& maker) {
    __syncthreads();  // the last one is no longer in use
    if (threadIdx.x == 0) new (words) T(maker());
    __syncthreads();  // this one is complete
    return *operator->();
  }

  FP8OPT_DEVICE const T* operator->() const { return reinterpret_cast<const T*>(words); }
};

}  // namespace fp8opt::detail::gpu
