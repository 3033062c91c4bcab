// A kernel names the storages that it can meet, and has code for those alone.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/words.h"

namespace fp8opt::detail::gpu {

// What loads and stores need of a tensor. The addresses are those of its element 0, even for a shard.
struct Array {
  std::uint8_t* codes;
  std::uint8_t* extra;  // scales or remainders
  StorageSet storage;   // a set of one, or empty for no array
};

inline constexpr StorageSet kWithScales = kScaledStorages | kPackedStorages;
static_assert((kWithScales & kSplitStorages) == 0, "Array::extra holds one or the other");

// A storage that is not `known` is taken for its plain codes, and its block scales are the caller's to apply.
FP8OPT_DEVICE Array array_of(const TensorRef& tensor, StorageSet known) {
  const Storage own = tensor.storage();
  const Storage storage = is_among(own, known) ? own : plain_storage(tensor.dtype);
  std::uint8_t* extra = tensor.scaling == Scaling::flat_128 ? tensor.flat_scale_at(0) : nullptr;
  if (is_among(storage, known & kSplitStorages)) extra = tensor.remainder_at(0);
  return {tensor.codes_at(0), extra, set_of(storage)};
}

template <int Bytes>
inline constexpr StorageSet kOfWidth = storages_where([](auto of) {
  return code_bytes(of.code, 1) == Bytes;
});

template <int Bytes>
inline constexpr StorageSet kWithRemainder = storages_where([](auto of) {
  return of.remainder_bytes == Bytes;
});

template <StorageSet Set>
struct FormSet {
  static constexpr StorageSet kSet = Set;

  FP8OPT_DEVICE static bool contains(const Array& array) { return (array.storage & Set) != 0; }

  // These look at the array only where the set leaves a doubt.
  template <int Bytes>
  FP8OPT_DEVICE static bool has_width(const Array& array) {
    return is_in<kOfWidth<Bytes>>(array);
  }
  template <int Bytes>
  FP8OPT_DEVICE static bool has_remainder(const Array& array) {
    return is_in<kWithRemainder<Bytes>>(array);
  }
  FP8OPT_DEVICE static bool has_scales(const Array& array) { return is_in<kWithScales>(array); }
  FP8OPT_DEVICE static bool is_packed(const Array& array) { return is_in<kPackedStorages>(array); }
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
