// An array is one of a parameter's tensors: its gradient, its weight, its master, or a slot such as a moment.
// Its storage is how it is kept: as a value that state_layout chooses, and as a form, which is the same as a
// type that kernels are compiled for.
#pragma once

#include <cstdint>

#include "fp8opt/detail/base/check.h"
#include "fp8opt/detail/tensor/format.h"

namespace fp8opt::detail {

// The values below kDTypeCount are plain_storage of each DType.
enum class Storage : std::uint8_t {
  f32 = static_cast<int>(DType::f32),
  scaled_f16 = kDTypeCount,
  scaled_e4m3,
  scaled_e5m2,
  scaled_i16,
  momentum_8,
  variance_16,
  variance_8,
  split_bf16,
  split_f16,
  split_bf16_8,
  split_f16_8,
  // Adam's moments in one word (packed_codec-inl.h). Each has block scales of its own.
  direction_5,
  root_11,
  none,
};

// Codes alone. A scale of the whole tensor, or those of a matrix's blocks, come on top.
FP8OPT_HOST_DEVICE constexpr Storage plain_storage(DType code) { return static_cast<Storage>(code); }

// A moment keeps its relative precision down to its code's least normal number, and below that it errs toward
// the smaller step. Unbiased rounding would now and then make a tiny value a whole step, many times itself.
// That limit is about 5e-5 of its block's largest value for E4M3, and 1e-9 for FP16 and E5M3.
enum class Floor : std::uint8_t {
  none,
  truncated,  // toward zero, for a momentum
  raised,     // to that number, for a variance, which divides
};

struct StorageTraits {
  DType code;
  int block = 0;  // the consecutive elements that share an E8M0 scale; 0 without such scales
  Floor floor = Floor::none;
  int remainder_bytes = 0;  // for each element; they extend a weight, whose codes these are, to its master
  bool packed = false;      // it has some of the bits of words that two arrays share
};

FP8OPT_HOST_DEVICE constexpr StorageTraits traits_of(Storage storage) {
  switch (storage) {
    case Storage::scaled_f16: return {DType::f16, kStateBlock};
    case Storage::scaled_e4m3: return {DType::e4m3, kStateBlock};
    case Storage::scaled_e5m2: return {DType::e5m2, kStateBlock};
    case Storage::scaled_i16: return {DType::i16, kStateBlock};
    case Storage::momentum_8: return {DType::e4m3, kStateBlock, Floor::truncated};
    case Storage::variance_16: return {DType::f16, kStateBlock, Floor::raised};
    case Storage::variance_8: return {DType::ue5m3, kStateBlock, Floor::raised};
    case Storage::split_bf16: return {DType::bf16, 0, Floor::none, 2};
    case Storage::split_f16: return {DType::f16, 0, Floor::none, 2};
    case Storage::split_bf16_8: return {DType::bf16, 0, Floor::none, 1};
    case Storage::split_f16_8: return {DType::f16, 0, Floor::none, 1};
    case Storage::direction_5:
    case Storage::root_11: return {DType::i16, kStateBlock, Floor::none, 0, true};
    case Storage::f32:
    case Storage::none: break;
  }
  return {static_cast<DType>(storage)};
}

struct StoredBytes {
  std::int64_t codes;
  std::int64_t scales;
  std::int64_t remainders;

  constexpr std::int64_t total() const { return codes + scales + remainders; }
};

constexpr StoredBytes stored_bytes(Storage storage, std::int64_t count) {
  const StorageTraits traits = traits_of(storage);
  const std::int64_t own_codes = storage == Storage::root_11 ? 0 : count;  // the directions count the words
  return {code_bytes(traits.code, own_codes), traits.block != 0 ? ceil_div(count, traits.block) : 0,
          traits.remainder_bytes * count};
}

// A bit for each member, so that one instruction tests whether a storage is among them.
using StorageSet = std::uint32_t;
static_assert(static_cast<int>(Storage::none) < 32);

// A DType stands for its plain storage.
template <class... Members>
FP8OPT_HOST_DEVICE constexpr StorageSet set_of(Members... members) {
  return ((1U << static_cast<int>(members)) | ...);
}

FP8OPT_HOST_DEVICE constexpr bool is_among(Storage storage, StorageSet set) {
  return (set_of(storage) & set) != 0;
}

template <class Test>
constexpr StorageSet storages_where(Test test) {
  StorageSet set = 0;
  for (int index = 0; index < static_cast<int>(Storage::none); ++index) {
    if (test(traits_of(static_cast<Storage>(index)))) set |= set_of(index);
  }
  return set;
}

// The general kernels are compiled for these sets. They follow from the traits, so a new storage joins them.
inline constexpr StorageSet kPlainStorages = set_of(kDTypeCount) - 1;
inline constexpr StorageSet kPackedStorages = storages_where([](auto of) { return of.packed; });
inline constexpr StorageSet kScaledStorages =
    storages_where([](auto of) { return of.block != 0; }) & ~kPackedStorages;
inline constexpr StorageSet kSplitStorages = storages_where([](auto of) { return of.remainder_bytes != 0; });
inline constexpr StorageSet kMomentStorages = storages_where([](auto of) { return of.floor != Floor::none; });
static_assert((kPlainStorages | kPackedStorages | kScaledStorages | kSplitStorages) ==
                  set_of(Storage::none) - 1,
              "a storage is in none of these sets, so no kernel would know it");

// Those of most weights and gradients, and those that only a recipe's casts write.
inline constexpr StorageSet kCommonStorages =
    set_of(DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2);
inline constexpr StorageSet kRecipeStorages = set_of(DType::e2m1, DType::hif8);

// The sums of held gradients, of which the fast kernels read the scaled ones in place too. They take these
// wide gradients quickest.
inline constexpr StorageSet kScaledGradients = set_of(Storage::scaled_f16, Storage::scaled_e4m3);
inline constexpr StorageSet kHeldStorages = set_of(DType::f32, DType::bf16) | kScaledGradients;
inline constexpr StorageSet kWideStorages = set_of(DType::f32, DType::bf16, DType::f16);

inline constexpr StorageSet kWritableStorages = kCommonStorages | kScaledStorages | kSplitStorages;
inline constexpr StorageSet kSlotStorages = set_of(DType::f32, Storage::scaled_f16) | kMomentStorages;
inline constexpr StorageSet kMasterStorages =
    kWritableStorages & ~kMomentStorages & ~set_of(Storage::scaled_e4m3, Storage::scaled_e5m2);

// The first member of `set` that has these codes under Scaling::flat_128, or none.
FP8OPT_HOST_DEVICE constexpr Storage scaled_storage(DType code, StorageSet set = kScaledStorages) {
  for (int index = kDTypeCount; index < static_cast<int>(Storage::none); ++index) {
    const auto storage = static_cast<Storage>(index);
    if (is_among(storage, set) && traits_of(storage).code == code) return storage;
  }
  return Storage::none;
}

// A storage at compile time.
template <Storage Kept>
struct Form {
  static constexpr Storage kStorage = Kept;
  static constexpr DType kCode = traits_of(Kept).code;
  static constexpr int kBytes = code_bytes(kCode, 1);  // rounded up
  static constexpr bool kScaled = is_among(Kept, kScaledStorages);
  static constexpr Floor kFloor = traits_of(Kept).floor;
  static constexpr int kRemainderBytes = traits_of(Kept).remainder_bytes;
  static constexpr bool kSplit = kRemainderBytes != 0;

  static_assert(static_cast<int>(kCode) < kDTypeCount, "traits_of lacks this storage");
  static_assert(!kScaled || traits_of(Kept).block == kStateBlock, "kernels and shards know one block");
};

template <DType Code>
using PlainForm = Form<plain_storage(Code)>;

// The member that `visit` tests for first. Most gradients are bf16.
FP8OPT_HOST_DEVICE constexpr Storage first_in(StorageSet set) {
  int index = (set & set_of(DType::bf16)) != 0 ? static_cast<int>(DType::bf16) : 0;
  while ((set & set_of(index)) == 0) ++index;
  return static_cast<Storage>(index);
}

// Returns use(Form<storage>{}), where `one` is set_of(storage) and a member of Set. `use` is compiled for
// every member, and a set of one costs no branch.
template <StorageSet Set, class Use>
FP8OPT_INLINE auto visit(StorageSet one, const Use& use) {
  constexpr Storage kFirst = first_in(Set);
  if constexpr (Set != set_of(kFirst)) {
    if (!is_among(kFirst, one)) return visit<Set & ~set_of(kFirst)>(one, use);
  }
  FP8OPT_CHECK(one == set_of(kFirst));
  return use(Form<kFirst>{});
}

}  // namespace fp8opt::detail
