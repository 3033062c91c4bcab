// Reads runs of tensors as floats, with the bits of TileOps::load. Fetching and decoding are separate steps,
// so that a kernel can have all its loads in flight before it needs the first.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/block_scales.h"
#include "fp8opt/detail/tensor/cuda/forms.h"
#include "fp8opt/detail/tensor/cuda/ptx.h"

namespace fp8opt::detail::gpu {

template <int N>
struct Codes {
  std::uint32_t words[N];  // 16-bit codes leave the second half to their remainders
  std::uint32_t scale_code;
};

template <class Set, int N, int Piece>
FP8OPT_DEVICE Codes<N> fetch(const Array& array, RunOf<N, Piece> run) {
  Codes<N> codes{};
  if (Set::template has_width<2>(array)) {
    load_words<2>(array.codes, run, codes.words);
    if (Set::template has_remainder<2>(array)) load_words<2>(array.extra, run, codes.words + N / 2);
    if (Set::template has_remainder<1>(array)) load_words<1>(array.extra, run, codes.words + N / 2);
  } else if (Set::template has_width<4>(array)) {
    load_words<4>(array.codes, run, codes.words);
  } else if (Set::has_nibbles(array)) {
    load_nibbles(array.codes, run, codes.words);
  } else {
    load_words<1>(array.codes, run, codes.words);
  }
  if (Set::has_scales(array) && run.has(0)) codes.scale_code = __ldca(array.extra + run.block());
  return codes;
}

template <int N>
FP8OPT_DEVICE void multiply(float (&values)[N], float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = scalar::mul(values[i], factor);
}

template <int N, int Piece>
FP8OPT_DEVICE void clear_tail(float (&values)[N], RunOf<N, Piece> run) {
  if (run.is_whole()) return;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = run.has(i) ? values[i] : 0;
}

template <DType Type>
FP8OPT_DEVICE float value_in(const std::uint32_t* words, int index) {
  constexpr int kBytes = PlainForm<Type>::kBytes;
  if (Type == DType::e4m3 && ptx::has_fp8_conversion()) {
    const std::uint32_t halves = ptx::e4m3_pair_to_halves(code_in<2>(words, index / 2));
    return scalar::from_half(code_in<2>(&halves, index % 2));
  }
  if constexpr (Type == DType::e5m2 || Type == DType::ue5m3) {
    // As scalar::decode, for two at once.
    const std::uint32_t halves = bytes_as_halves(words, index / 2) >> (Type == DType::ue5m3 ? 1 : 0);
    return scalar::from_half(code_in<2>(&halves, index % 2));
  } else if constexpr (Type == DType::bf16) {
    return scalar::to_float(index % 2 == 0 ? words[index / 2] << 16 : words[index / 2] & 0xFFFF0000);
  } else if constexpr (Type == DType::f32) {
    return scalar::to_float(words[index]);
  } else {
    return scalar::decode_narrow<Type>(code_in<kBytes>(words, index));
  }
}

// Codes, times their block's scale if the form is scaled. Such a run may not cross blocks.
template <class F, int N>
FP8OPT_DEVICE void decode_as(const Codes<N>& codes, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = value_in<F::kCode>(codes.words, i);
    if constexpr (F::kStorage == Storage::split_bf16_8) {
      // One instruction makes it a remainder of two bytes.
      const std::uint32_t remainder = __byte_perm(codes.words[N / 2 + i / 4], 0, 0x4404 + 0x10 * (i % 4));
      values[i] = scalar::join_master<Form<Storage::split_bf16>>(values[i], remainder);
    } else if constexpr (F::kSplit) {
      values[i] = scalar::join_master<F>(values[i], code_in<F::kRemainderBytes>(codes.words + N / 2, i));
    }
  }
  if constexpr (F::kScaled) multiply(values, scalar::e8m0_value(codes.scale_code));
}

template <class Set, int N>
FP8OPT_DEVICE void decode(const Array& array, const Codes<N>& codes, float (&values)[N]) {
  Set::visit(array, [&](auto form) { decode_as<decltype(form)>(codes, values); });
}

// All the steps at once, for any run, with ViewForms or SourceForms. Values past a tail are zero.
template <class Set, int N>
FP8OPT_DEVICE void load(const TensorRef& tensor, const Array& array, RunOf<N> run, float (&values)[N]) {
  decode<Set>(array, fetch<Set>(array, run), values);
  if (tensor.scaling == Scaling::flat_128 && run.is_whole() &&
      (run.begin & (kStateBlock - 1)) + N <= kStateBlock) {
    multiply(values, scalar::e8m0_value(__ldca(array.extra + run.block())));
  } else if (has_blocks(tensor.scaling)) {
    apply_block_scales(tensor, run, values);
  }
  if (tensor.scale_inv != nullptr) multiply(values, __ldca(tensor.scale_inv));
  clear_tail(values, run);
}

template <class Set, int N>
FP8OPT_DEVICE void load(const TensorRef& tensor, RunOf<N> run, float (&values)[N]) {
  load<Set>(tensor, array_of(tensor, Set::kSet), run, values);
}

}  // namespace fp8opt::detail::gpu
