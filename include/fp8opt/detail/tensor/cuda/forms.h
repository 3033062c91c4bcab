// The ways in which a tensor may be stored, as types. A kernel names the set that it can meet, and has code
// for those alone; a set of one costs no branch.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/words.h"

namespace fp8opt::detail::gpu {

enum class Storage : std::uint8_t {
  plain,
  flat,     // Scaling::flat_128
  floored,  // the same, with TensorRef::floored
  split,    // with a remainder
};

// Each form has a bit, so that one instruction tells whether an array's form is in a set.
FP8OPT_HOST_DEVICE constexpr std::uint32_t form_bit(DType dtype, Storage storage) {
  return 1U << (4 * static_cast<int>(dtype) + static_cast<int>(storage));
}

FP8OPT_DEVICE Storage storage_of(const TensorRef& tensor) {
  if (tensor.scaling != Scaling::flat_128)
    return tensor.remainder != nullptr ? Storage::split : Storage::plain;
  return tensor.floored || tensor.dtype == DType::ue5m3 ? Storage::floored : Storage::flat;
}

// What loads and stores need of a tensor. Runs count from the element at `codes`.
struct Array {
  std::uint8_t* codes;
  std::uint8_t* extra;  // flat scales, or remainders
  std::uint32_t form;
};

// `origin` is a multiple of kBlock.
FP8OPT_DEVICE Array array_of(const TensorRef& tensor, std::int64_t origin = 0) {
  const Storage storage = storage_of(tensor);
  std::uint8_t* extra = nullptr;
  if (storage == Storage::split) {
    extra = reinterpret_cast<std::uint8_t*>(tensor.remainder + (origin - tensor.first));
  } else if (storage != Storage::plain) {
    extra = tensor.flat_scale_at(origin);
  }
  return {tensor.codes_at(origin), extra, form_bit(tensor.dtype, storage)};
}

template <DType Type, Storage How = Storage::plain>
struct Form {
  static constexpr DType kType = Type;
  static constexpr Storage kStorage = How;
  static constexpr int kBytes = code_bytes(Type, 1);  // in a register
  static constexpr bool kFlat = How == Storage::flat || How == Storage::floored;
  static constexpr bool kSplit = How == Storage::split;

  static constexpr std::uint32_t kBit = form_bit(Type, How);
  static constexpr std::uint32_t kBitsOfType = 0xF * form_bit(Type, Storage::plain);
};

template <class... Forms>
struct FormSet {
  template <class... More>
  using With = FormSet<Forms..., More...>;
  template <class... More>
  using After = FormSet<More..., Forms...>;
  template <class Other>
  using Plus = typename Other::template After<Forms...>;

  static constexpr std::uint32_t kBits = (Forms::kBit | ...);

  FP8OPT_DEVICE static bool contains(const Array& array) { return (array.form & kBits) != 0; }

  // These four look at the array only where the set leaves a doubt.
  template <int Bytes>
  FP8OPT_DEVICE static bool has_width(const Array& array) {
    return is_among<((Forms::kBytes == Bytes ? Forms::kBitsOfType : 0) | ...)>(array);
  }
  FP8OPT_DEVICE static bool is_flat(const Array& array) {
    return is_among<((Forms::kFlat ? Forms::kBit : 0) | ...)>(array);
  }
  FP8OPT_DEVICE static bool has_nibbles(const Array& array) {
    return is_among<((Forms::kType == DType::e2m1 ? Forms::kBitsOfType : 0) | ...)>(array);
  }
  FP8OPT_DEVICE static bool is_split(const Array& array) {
    return is_among<((Forms::kSplit ? Forms::kBit : 0) | ...)>(array);
  }

  // Calls use(form) with the array's form. The last form of each format stands for all that are not named.
  template <class Use>
  FP8OPT_DEVICE static void visit(const Array& array, const Use& use) {
    visit_among<Use, Forms...>(array, use);
  }

 private:
  template <std::uint32_t Bits>
  FP8OPT_DEVICE static bool is_among(const Array& array) {
    return (kBits & ~Bits) == 0 || (array.form & Bits) != 0;
  }

  template <class Use, class First, class... Rest>
  FP8OPT_DEVICE static void visit_among([[maybe_unused]] const Array& array, const Use& use) {
    constexpr bool kAlone = ((First::kType != Rest::kType) && ...);
    if constexpr (sizeof...(Rest) == 0) {
      use(First{});
    } else if ((array.form & (kAlone ? First::kBitsOfType : First::kBit)) != 0) {
      use(First{});
    } else {
      visit_among<Use, Rest...>(array, use);
    }
  }
};

using PlainForms =
    FormSet<Form<DType::bf16>, Form<DType::f32>, Form<DType::f16>, Form<DType::e4m3>, Form<DType::e5m2>>;

// To write.
using WeightForms = PlainForms::With<Form<DType::f16, Storage::flat>, Form<DType::e4m3, Storage::flat>,
                                     Form<DType::e5m2, Storage::flat>>;
using SplitForms = FormSet<Form<DType::bf16, Storage::split>, Form<DType::f16, Storage::split>>;
using DestinationForms = WeightForms::Plus<SplitForms>::With<Form<DType::e4m3, Storage::floored>,
                                                             Form<DType::f16, Storage::floored>,
                                                             Form<DType::ue5m3, Storage::floored>>;

// To read with `load`, which applies block scales of any kind by itself.
using ViewForms = PlainForms::With<Form<DType::ue5m3>, Form<DType::hif8>, Form<DType::e2m1>>;
using SourceForms = SplitForms::Plus<ViewForms>;

}  // namespace fp8opt::detail::gpu
