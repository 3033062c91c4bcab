// Moves a thread's run of codes between memory and registers, whatever they mean.
//
// Loops over arrays of registers go by index: nvcc puts an array that a range-for walks in local memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fp8opt/detail/tensor/tensor_ref.h"

#define FP8OPT_DEVICE __device__ __forceinline__

namespace fp8opt::detail::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kVectorBytes = 16;

// A run is the N elements of an array that a thread holds in registers, in pieces of consecutive ones. Where
// there are several pieces, those of neighbouring lanes interleave to fill a block, so that a warp's stores
// fill whole sectors of 32 bytes.
template <int N, int Piece = N>
struct RunOf {
  static constexpr int kStride = kStateBlock / N * Piece;  // from one piece to the next
  static constexpr int kSpan = (N / Piece - 1) * kStride + Piece;

  // Of the run's element i, from `begin`.
  FP8OPT_DEVICE static constexpr int offset(int i) { return i / Piece * kStride + i % Piece; }

  FP8OPT_DEVICE bool has(int i) const { return checked || offset(i) < count; }
  FP8OPT_DEVICE bool is_whole() const { return has(N - 1); }
  FP8OPT_DEVICE std::uint64_t block() const { return static_cast<std::uint64_t>(begin) / kStateBlock; }

  std::int64_t begin;
  int count;             // of the array's elements from `begin` on, up to kSpan; fewer make a tail
  bool checked = false;  // known to be whole, and aligned in every array
};

// The part of a run that lies before `end`, which may be none.
template <int N, int Piece = N>
FP8OPT_DEVICE RunOf<N, Piece> run_before(std::int64_t begin, std::int64_t end) {
  constexpr int kSpan = RunOf<N, Piece>::kSpan;
  const std::int64_t left = end - begin;
  return {begin, left >= kSpan ? kSpan : left > 0 ? static_cast<int>(left) : 0};
}

FP8OPT_DEVICE bool is_aligned(const void* address, int bytes = kVectorBytes) {
  return (reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) == 0;
}

template <int Bytes>
using Unsigned = std::conditional_t<Bytes == 1, std::uint8_t,
                                    std::conditional_t<Bytes == 2, std::uint16_t, std::uint32_t>>;

template <int Bytes>
FP8OPT_DEVICE Unsigned<Bytes> code_in(const std::uint32_t* words, int index) {
  return static_cast<Unsigned<Bytes>>(words[index * Bytes / 4] >> index * Bytes % 4 * 8);
}

// A selector's digits name the result's bytes from the top: 0 to 3 are the first operand's and 4 to 7 the
// second's. These are two codes of a byte, each as the high byte of a half.
FP8OPT_DEVICE std::uint32_t bytes_as_halves(const std::uint32_t* words, int pair) {
  return __byte_perm(words[pair / 2], 0, pair % 2 == 0 ? 0x1404 : 0x3424);
}

// Packs Bytes of each of code(0) to code(N - 1), from its byte First upward.
template <int Bytes, int N, int First = 0, class Code>
FP8OPT_DEVICE void pack(std::uint32_t* words, const Code& code) {
#pragma unroll
  for (int word = 0; word < N * Bytes / 4; ++word) {
    const int first = word * 4 / Bytes;
    if constexpr (Bytes == 4) {
      words[word] = code(first);
    } else if constexpr (Bytes == 2) {
      words[word] = __byte_perm(code(first), code(first + 1), 0x5410 + 0x1111 * First);
    } else {
      words[word] = __byte_perm(__byte_perm(code(first), code(first + 1), 0x40 + 0x11 * First),
                                __byte_perm(code(first + 2), code(first + 3), 0x40 + 0x11 * First), 0x5410);
    }
  }
}

// The widest access that a piece of this many bytes fills.
template <int Bytes>
using Access = std::conditional_t<Bytes == 4, std::uint32_t, std::conditional_t<Bytes == 8, uint2, uint4>>;

template <int Bytes, int N, int Piece>
FP8OPT_DEVICE bool is_vector(const void* codes, RunOf<N, Piece> run) {
  return __builtin_expect(run.checked, true) ||
         (run.is_whole() && is_aligned(codes, sizeof(Access<Piece * Bytes>)));
}

// Codes past a tail are zero. The loads go through L1, where neighbouring ones share their sectors.
template <int Bytes, int N, int Piece>
FP8OPT_DEVICE void load_words(const void* array, RunOf<N, Piece> run, std::uint32_t* words) {
  using Vector = Access<Piece * Bytes>;
  const Unsigned<Bytes>* codes = static_cast<const Unsigned<Bytes>*>(array) + run.begin;
  if (!is_vector<Bytes>(codes, run)) {
    pack<Bytes, N>(words,
                   [&](int i) -> std::uint32_t { return run.has(i) ? __ldca(codes + run.offset(i)) : 0; });
    return;
  }
#pragma unroll
  for (int i = 0; i < N; i += sizeof(Vector) / Bytes) {
    const Vector vector = __ldca(reinterpret_cast<const Vector*>(codes + run.offset(i)));
    std::memcpy(words + i * Bytes / 4, &vector, sizeof vector);
  }
}

// Gives each 4-bit code a byte.
template <int N, int Piece>
FP8OPT_DEVICE void load_nibbles(const void* array, RunOf<N, Piece> run, std::uint32_t* words) {
  const std::uint8_t* bytes = static_cast<const std::uint8_t*>(array) + run.begin / 2;
  const auto odd = static_cast<int>(run.begin & 1);
  pack<1, N>(words, [&](int i) -> std::uint32_t {
    const int nibble = odd + run.offset(i);
    return run.has(i) ? __ldca(bytes + (nibble >> 1)) >> (nibble & 1) * 4 & 0xF : 0;
  });
}

template <int Bytes, int N, int Piece>
FP8OPT_DEVICE void store_words(void* array, RunOf<N, Piece> run, const std::uint32_t* words) {
  using Vector = Access<Piece * Bytes>;
  Unsigned<Bytes>* codes = static_cast<Unsigned<Bytes>*>(array) + run.begin;
  if (!is_vector<Bytes>(codes, run)) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (run.has(i)) __stwb(codes + run.offset(i), code_in<Bytes>(words, i));
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < N; i += sizeof(Vector) / Bytes) {
    Vector vector;
    std::memcpy(&vector, words + i * Bytes / 4, sizeof vector);
    __stwb(reinterpret_cast<Vector*>(codes + run.offset(i)), vector);
  }
}

}  // namespace fp8opt::detail::gpu
