// What nvcc gives a kernel: qualifiers, thread indices, barriers, warp operations, atomics and cached loads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tests/emulation/memory.h"
#include "tests/emulation/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are CUDA's.

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads(int line = __builtin_LINE()) { fp8opt::emulation::block_barrier(line); }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source_lane) {
  using fp8opt::emulation::WarpOperation;
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = fp8opt::emulation::warp_collective(WarpOperation::shuffle, mask, bits, source_lane % 32);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  return fp8opt::emulation::warp_collective(fp8opt::emulation::WarpOperation::ballot, mask,
                                            predicate ? 1 : 0);
}

inline bool __any_sync(unsigned mask, bool predicate) { return __ballot_sync(mask, predicate) != 0; }

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return fp8opt::emulation::warp_collective(fp8opt::emulation::WarpOperation::max, mask, value);
}

// Threads give way only at barriers and warp operations, so plain updates are atomic.
template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  const T old = *address;
  *address = value;
  return old;
}

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, *address + value);
}

template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, std::max(*address, value));
}

template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, *address | value);
}

// Unlike plain pointers, these check each access against its allocation and its alignment.
template <class T>
T __ldcg(const T* address) {
  fp8opt::emulation::check_access(address, sizeof(T));
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
T __ldca(const T* address) {
  return __ldcg(address);
}

template <class T>
void __stwb(T* address, std::type_identity_t<T> value) {
  fp8opt::emulation::check_access(address, sizeof(T));
  std::memcpy(address, &value, sizeof(T));
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  const auto pick = [&](int place) {
    return static_cast<unsigned>(bytes >> 8 * (selector >> 4 * place & 7) & 0xFF) << 8 * place;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
