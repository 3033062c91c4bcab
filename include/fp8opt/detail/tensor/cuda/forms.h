// A kernel names the storages that it can meet, and has code for those alone.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/words.h"

namespace fp8opt::detail::gpu {

// What loads and stores need of a tensor. Runs count from the element at `codes`.
struct Array {
  std::uint8_t* codes;
  std::uint8_t* extra;  // scales or remainders
  StorageSet storage;   // a set of one, or empty for no array
};

static_assert((kScaledStorages & kSplitStorages) == 0, "Array::extra holds one or the other");

FP8OPT_DEVICE Array array_as(Storage storage, const TensorRef& tensor, std::int64_t origin = 0) {
  std::uint8_t* extra = tensor.scaling == Scaling::flat_128 ? tensor.flat_scale_at(origin) : nullptr;
  if (is_among(storage, kSplitStorages)) extra = tensor.remainder_at(origin);
  return {tensor.codes_at(origin), extra, set_of(storage)};
}

FP8OPT_DEVICE Array array_of(const TensorRef& tensor) { return array_as(tensor.storage(), tensor); }

// For code that applies block scales by itself, and so takes a scaled storage for its plain codes.
FP8OPT_DEVICE Array unscaled_array_of(const TensorRef& tensor) {
  return array_as(is_among(tensor.kept, kSplitStorages) ? tensor.kept : plain_storage(tensor.dtype), tensor);
}

template <int Bytes>
inline constexpr StorageSet kOfWidth = storages_where([](auto of) {
  return code_bytes(of.code, 1) == Bytes;
});

template <StorageSet Set>
struct FormSet {
  static constexpr StorageSet kSet = Set;

  FP8OPT_DEVICE static bool contains(const Array& array) { return (array.storage & Set) != 0; }

  // These four look at the array only where the set leaves a doubt.
  template <int Bytes>
  FP8OPT_DEVICE static bool has_width(const Array& array) {
    return is_in<kOfWidth<Bytes>>(array);
  }
  FP8OPT_DEVICE static bool is_scaled(const Array& array) { return is_in<kScaledStorages>(array); }
  FP8OPT_DEVICE static bool is_split(const Array& array) { return is_in<kSplitStorages>(array); }
  FP8OPT_DEVICE static bool has_nibbles(const Array& array) { return is_in<set_of(DType::e2m1)>(array); }

  template <class Use>
  FP8OPT_DEVICE static void visit(const Array& array, const Use& use) {
    detail::visit<Set>(array.storage, use);
  }

 private:
  template <StorageSet Kind>
  FP8OPT_DEVICE static bool is_in(const Array& array) {
    return (Set & ~Kind) == 0 || (array.storage & Kind & Set) != 0;
  }
};

template <auto... Members>
using FormsOf = FormSet<set_of(Members...)>;

using CommonForms = FormSet<kCommonStorages>;

// To read with `load`, which applies block scales of any kind by itself.
using ViewForms = FormSet<kPlainStorages>;
using SourceForms = FormSet<kPlainStorages | kSplitStorages>;

}  // namespace fp8opt::detail::gpu
