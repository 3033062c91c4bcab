// Sums of squares. Four threads sum a block of 128 in the order that optimizer/cpu/norm.cpp defines.
#pragma once

#include "fp8opt/detail/optimizer/cuda/chunks.h"
#include "fp8opt/detail/tensor/cuda/load.h"

namespace fp8opt::detail::gpu {

inline constexpr int kNormThreads = 256;
inline constexpr int kResidentNormBlocks = FP8OPT_TUNE_NORM_RESIDENT;

inline constexpr int kPartials = 32;
inline constexpr int kChain = kNormBlock / kPartials;
inline constexpr int kTeam = 4;  // the threads of one block of elements
inline constexpr int kRun = kPartials / kTeam;
inline constexpr int kTeams = kNormThreads / kTeam;

// An ExactSum for each team, so that adding to it needs no atomics.
using TeamSums = std::uint64_t[ExactSum::kWords][kTeams];

using Word = unsigned long long;  // NOLINT(google-runtime-int): the type that CUDA's atomics take

inline constexpr StorageSet kPlainGrads = kCommonStorages | kScaledGradients;

inline constexpr int kWarpSquares = kWarp / kTeam * kNormBlock;
inline constexpr int kRoundElements = kTeams * kNormBlock;

// One thread's part of a block's sum.
struct Partials {
  float sums[kRun] = {};

  FP8OPT_DEVICE void add_squares(const float (&values)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = scalar::mul_add(values[i], values[i], sums[i]);
  }

  // The bits of the block's sum, in every thread of the team.
  FP8OPT_DEVICE std::uint32_t reduce() {
#pragma unroll
    for (int count = kRun / 2; count > 0; count /= 2) {
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] = scalar::add(sums[2 * i], sums[2 * i + 1]);
    }
    const float pair = scalar::add(sums[0], __shfl_xor_sync(kAllLanes, sums[0], 1));
    return scalar::to_bits(scalar::add(pair, __shfl_xor_sync(kAllLanes, pair, 2)));
  }
};

// Where this thread's run for a link of the chains begins, from the warp's first element.
FP8OPT_DEVICE int offset_of(int link) {
  return threadIdx.x % kWarp / kTeam * kNormBlock + link * kPartials + threadIdx.x % kTeam * kRun;
}

FP8OPT_DEVICE void add_block(TeamSums& sums, std::uint32_t sum, int exponent) {
  if (threadIdx.x % kTeam != 0) return;
  const ExactSum::Term term = ExactSum::term(sum, exponent);
  sums[term.word][threadIdx.x / kTeam] += term.digits & ExactSum::kDigitMask;
  sums[term.word + 1][threadIdx.x / kTeam] += term.digits >> ExactSum::kDigitBits;
}

// The usual case: whole, aligned blocks with ordinary sums, or of zeros, as unused embedding rows are.
// Returns where the warp met anything else.
template <class F>
FP8OPT_DEVICE std::int64_t add_plain_squares(const TensorRef& grad, Range range, bool counts,
                                             TeamSums& sums) {
  const Array array{grad.codes_at(0), F::kScaled ? grad.flat_scale_at(0) : nullptr, set_of(F::kStorage)};
  const float scale = grad.scale_inv != nullptr ? __ldca(grad.scale_inv) : 1;
  constexpr bool kTakesScale = F::kBytes == 1 || F::kScaled;
  if (!kTakesScale && scale != 1) return range.begin;
#pragma unroll 1
  for (; range.size() >= kWarpSquares; range.begin += kRoundElements) {
    Codes<kRun> codes[kChain];
#pragma unroll
    for (int link = 0; link < kChain; ++link) {
      codes[link] =
          fetch<FormsOf<F::kStorage>>(array, RunOf<kRun>{range.begin + offset_of(link), kRun, true});
    }
    Partials partials;
    std::uint32_t any_bits = 0;
#pragma unroll
    for (int link = 0; link < kChain; ++link) {
#pragma unroll
      for (int word = 0; word < kRun * F::kBytes / 4; ++word) any_bits |= codes[link].words[word];
      float values[kRun];
      decode_as<F>(codes[link], values);
      if (kTakesScale) multiply(values, scale);
      partials.add_squares(values);
    }
    const std::uint32_t sum = partials.reduce();
    if (__any_sync(kAllLanes, !is_ordinary_sum(sum) && (sum | any_bits) != 0)) break;
    if (counts) add_block(sums, sum, 0);
  }
  return range.begin;
}

FP8OPT_DEVICE std::uint32_t block_sum(const TensorRef& grad, Range range, float prescale) {
  Partials partials;
#pragma unroll 1
  for (int link = 0; link < kChain; ++link) {
    float values[kRun];
    load<ViewForms>(grad, run_before<kRun>(range.begin + offset_of(link), range.end), values);
    multiply(values, prescale);
    partials.add_squares(values);
  }
  return partials.reduce();
}

// One round of a warp, for any gradient. Returns false if a value is not finite.
FP8OPT_DEVICE bool add_any_squares(const TensorRef& grad, Range range, bool counts, TeamSums& sums) {
  std::uint32_t sum = block_sum(grad, range, 1);
  const bool ordinary = is_ordinary_sum(sum);
  const bool small = sum < scalar::to_bits(kSmallBlockSum);
  if (__any_sync(kAllLanes, !ordinary)) {
    sum = block_sum(grad, range, ordinary ? 1 : small ? kSmallPrescale : kLargePrescale);
  }
  if (sum >= scalar::kInfinityBits) return false;
  if (counts) add_block(sums, sum, ordinary ? 0 : small ? kSmallSumExponent : kLargeSumExponent);
  return true;
}

FP8OPT_DEVICE bool add_squares(const TensorRef& grad, Range range, bool counts, TeamSums& sums) {
  const bool is_plain = !has_matrix_blocks(grad.scaling) && is_among(grad.storage(), kPlainGrads) &&
                        is_aligned(grad.codes_at(range.begin));
  bool finite = true;
  for (range.begin += threadIdx.x / kWarp * kWarpSquares; !range.empty(); range.begin += kRoundElements) {
    if (is_plain) {
      visit<kPlainGrads>(set_of(grad.storage()), [&](auto form) {
        range.begin = add_plain_squares<decltype(form)>(grad, range, counts, sums);
      });
    }
    if (!range.empty()) finite &= add_any_squares(grad, range, counts, sums);
  }
  return finite;
}

// The whole block takes part in these two.
FP8OPT_DEVICE void clear_sums(TeamSums& sums) {
  if (threadIdx.x % kTeam != 0) return;
  for (auto& word : sums) word[threadIdx.x / kTeam] = 0;
}

// Adds the teams' sums to those of the two that are not null, and clears them.
FP8OPT_DEVICE void hand_in(TeamSums& sums, ExactSum* first, ExactSum* second = nullptr) {
  __syncthreads();  // every team has finished
  if (threadIdx.x < ExactSum::kWords) {
    Word total = 0;
    for (int team = 0; team < kTeams; ++team) total += sums[threadIdx.x][(team + threadIdx.x) % kTeams];
    if (total != 0 && first != nullptr) atomicAdd(reinterpret_cast<Word*>(first->words + threadIdx.x), total);
    if (total != 0 && second != nullptr)
      atomicAdd(reinterpret_cast<Word*>(second->words + threadIdx.x), total);
  }
  __syncthreads();  // the sums may be cleared
  clear_sums(sums);
}

}  // namespace fp8opt::detail::gpu
