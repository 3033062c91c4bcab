// The keys of stochastic rounding. The noise itself is `noise_at` in codec-inl.h.
#pragma once

#include <cstdint>

#include "fp8opt/detail/macros.h"

namespace fp8opt::detail {

// A fresh multiplier on every step keeps any two elements from rounding alike over time.
struct NoiseKey {
  std::uint32_t multiplier = 1;
  std::uint32_t offset = 0;
};

// The SplitMix64 finalizer.
FP8OPT_HOST_DEVICE constexpr std::uint64_t mix64(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// `id` tells tensors apart, and `step` the roundings of one tensor.
FP8OPT_HOST_DEVICE constexpr NoiseKey noise_key(std::uint64_t seed, std::uint64_t id, std::int64_t step) {
  constexpr std::uint64_t kGolden = 0x9E3779B97F4A7C15;
  const std::uint64_t key = mix64(mix64(mix64(seed + kGolden) ^ id) + kGolden * step);
  // An odd multiplier gives each of 2^32 elements its own noise.
  return {static_cast<std::uint32_t>(key) | 1U, static_cast<std::uint32_t>(key >> 32)};
}

}  // namespace fp8opt::detail
