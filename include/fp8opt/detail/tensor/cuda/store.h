// Writes floats to tensors. The whole warp has to take part.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/encoder.h"

namespace fp8opt::detail::gpu {

// Casts give each thread a run of consecutive elements.
inline constexpr int kRunLength = 16;
inline constexpr int kBlockLanes = kStateBlock / kRunLength;
inline constexpr int kWarpElements = kWarp * kRunLength;

using RunValues = float[kRunLength];
using Run = RunOf<kRunLength>;

// Calls body(run) with this thread's runs of the range, which `warps` warps share. All lanes of a warp make
// the same number of calls.
template <class Body>
FP8OPT_DEVICE void for_each_run(Range range, std::int64_t warp, std::int64_t warps, const Body& body) {
#pragma unroll 1
  for (std::int64_t begin = range.begin + warp * kWarpElements; begin < range.end;
       begin += warps * kWarpElements) {
    body(run_before<kRunLength>(begin + threadIdx.x % kWarp * kRunLength, range.end));
  }
}

// The same, with the warps of a row of the grid, whose blocks have this many threads.
template <int Threads, class Body>
FP8OPT_DEVICE void for_each_run_of_grid(Range range, const Body& body) {
  for_each_run(range, blockIdx.x * (Threads / kWarp) + threadIdx.x / kWarp, gridDim.x * (Threads / kWarp),
               body);
}

FP8OPT_DEVICE void raise_from_warp(std::uint32_t* amax_bits, std::uint32_t bits) {
  bits = __reduce_max_sync(kAllLanes, bits);
  if (threadIdx.x % kWarp == 0 && bits != 0) atomicMax(amax_bits, bits);
}

// Values past a tail have to be zero, and `amax` is amax_of them. Returns the codes, and with them the code
// of their block's scale, which is not stored.
template <class Set, int N, int Piece>
FP8OPT_DEVICE Codes<N> store_codes(const Array& array, RunOf<N, Piece> run, const Rounding& rounding,
                                   const float (&values)[N], float amax) {
  Codes<N> codes{};
  const Encoder<N, Piece> encoder(values, amax, rounding);
  Set::visit(array, [&](auto form) { encoder.template encode<decltype(form)>(codes); });
  if (Set::template has_width<2>(array)) {
    store_words<2>(array.codes, run, codes.words);
    if (Set::template has_remainder<2>(array)) store_words<2>(array.extra, run, codes.words + N / 2);
    if (Set::template has_remainder<1>(array)) store_words<1>(array.extra, run, codes.words + N / 2);
  } else if (Set::template has_width<4>(array)) {
    store_words<4>(array.codes, run, codes.words);
  } else {
    store_words<1>(array.codes, run, codes.words);
  }
  return codes;
}

// The codes and the scale.
template <class Set>
FP8OPT_DEVICE void store(const Array& array, Run run, const Rounding& rounding, const RunValues& values) {
  const std::uint32_t scale_code = store_codes<Set>(array, run, rounding, values, amax_of(values)).scale_code;
  if (Set::has_scales(array) && threadIdx.x % kBlockLanes == 0 && run.has(0)) {
    __stwb(array.extra + run.block(), static_cast<std::uint8_t>(scale_code));
  }
}

template <class Set>
FP8OPT_DEVICE void store(const TensorRef& tensor, Run run, const Rounding& rounding,
                         const RunValues& values) {
  store<Set>(array_of(tensor, Set::kSet), run, rounding, values);
}

}  // namespace fp8opt::detail::gpu
