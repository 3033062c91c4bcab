// One round of a thread of the update: it loads its run of each array, advances them, and stores them.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/update_task.h"
#include "fp8opt/detail/tensor/cuda/store.h"

namespace fp8opt::detail::gpu {

inline constexpr int kHeld = FP8OPT_TUNE_ELEMENTS;  // by a thread in one round
inline constexpr int kHeldByWarp = kWarp * kHeld;
inline constexpr int kLanesOfBlock = kStateBlock / kHeld;

static_assert((kHeld == 8 || kHeld == 16) && FP8OPT_TUNE_PIECE % 4 == 0 && kHeld % FP8OPT_TUNE_PIECE == 0);

// A piece that took two stores would leave the sectors of each half full, so floats go in pieces of four.
template <StorageSet Stored>
inline constexpr int kPieceFor = (Stored & kOfWidth<4>) != 0 ? kVectorBytes / 4 : FP8OPT_TUNE_PIECE;

template <int Slots>
struct Held {
  float grad[kHeld];
  float master[kHeld];
  float slots[Slots > 0 ? Slots : 1][kHeld];
};

// A layout names the storages that the code for a chunk has to expect. This one takes any chunk. One that is
// not kGeneral has whole, aligned runs, all its slots, and a gradient that is_plain_grad. If its master can
// feed back its errors, it does.
template <int Slots, StorageSet SlotSet>
struct AnyLayout {
  static constexpr bool kGeneral = true;
  static constexpr int kSlots = Slots;
  static constexpr int kPiece = kPieceFor<kMasterStorages>;
  static constexpr StorageSet kMasters = kMasterStorages;
  static constexpr StorageSet kWeights = kCommonStorages;  // of one that is written beside its master
  template <int Index>
  static constexpr StorageSet kSlot = SlotSet;
};

// Masters that are their own weights, and round so coarsely that Adam feeds the errors back.
inline constexpr StorageSet kCoarseMasters = kCommonStorages & ~set_of(DType::f32);

using StraightGrads = FormSet<kCommonStorages | kScaledGradients>;

// These have no use for a scale.
inline constexpr StorageSet kWideGrads = set_of(DType::f32, DType::bf16);

FP8OPT_DEVICE bool is_plain_grad(const UpdateTask& task) {
  const bool has_scale =
      scalar::to_bits(task.prepared->scale_invs[PreparedUpdate::kGrad]) != scalar::to_bits(1);
  const StorageSet plain = has_scale ? StraightGrads::kSet & ~kWideGrads : StraightGrads::kSet;
  return task.prepared->grad_with_blocks == nullptr &&
         (task.array(PreparedUpdate::kGrad).storage & plain) != 0;
}

template <class Layout>
class Round {
 public:
  using Run = RunOf<kHeld, Layout::kPiece>;

  FP8OPT_DEVICE Round(UpdateTask& task, Run run) : task_(task), run_(run) {}

  // Returns the bits of the amax of the new masters.
  template <class Rule>
  FP8OPT_DEVICE std::uint32_t update(const Rule& rule) {
    load();
    const std::uint32_t index =
        task_.whole_index[run_.block()] + static_cast<unsigned>(run_.begin) % kStateBlock;
    const Rounding rounding = Rounding{1, true, task_.scalars().noise}.from(index);
    advance(rule, rounding);

    const float amax = store_master(rule, rounding);
    if constexpr (Layout::kWeights != 0) {
      if (array(kWeight).storage != 0) {
        store<FormSet<Layout::kWeights>>(kWeight, {task_.scalars().weight_scale}, held_.master, amax);
      }
    }
    for_each_slot<kSlotStorages>([&](auto forms, int slot) {
      clear_tail(held_.slots[slot], run_);
      store<decltype(forms)>(kFirstSlot + slot, rounding, held_.slots[slot], amax_of(held_.slots[slot]));
    });
    return scalar::to_bits(amax);
  }

 private:
  using Master = FormSet<Layout::kMasters>;

  static constexpr int kGrad = PreparedUpdate::kGrad;
  static constexpr int kWeight = PreparedUpdate::kWeight;
  static constexpr int kMaster = PreparedUpdate::kMaster;
  static constexpr int kFirstSlot = PreparedUpdate::kFirstSlot;

  FP8OPT_DEVICE Array array(int index) const { return task_.array(index); }

  // Calls use(forms, slot) for each slot that the plan has in one of these storages.
  template <StorageSet Among, int Slot = 0, class Use>
  FP8OPT_DEVICE void for_each_slot([[maybe_unused]] const Use& use) const {
    if constexpr (Slot < Layout::kSlots) {
      using Forms = FormSet<Layout::template kSlot<Slot> & Among>;
      if constexpr (Forms::kSet != 0) {
        if (!Layout::kGeneral || Forms::contains(array(kFirstSlot + Slot))) use(Forms{}, Slot);
      }
      for_each_slot<Among, Slot + 1>(use);
    }
  }

  // Every load is under way before the first is needed.
  FP8OPT_DEVICE void load() {
    const Codes<kHeld> master = fetch<Master>(array(kMaster), run_);
    for_each_slot<~StorageSet{0}>([&](auto forms, int slot) {
      slot_codes_[slot] = fetch<decltype(forms)>(array(kFirstSlot + slot), run_);
    });
    if (FP8OPT_TUNE_PREFETCH) prefetch_next_round();
    load_grad();
    multiply(held_.grad, task_.scalars().grad_factor);

    decode<Master>(array(kMaster), master, held_.master);
    if (Master::template has_width<1>(array(kMaster))) {
      multiply(held_.master, task_.prepared->scale_invs[kMaster]);
    }
  }

  FP8OPT_DEVICE void load_grad() {
    const Array grad = array(kGrad);
    const float scale_inv = task_.prepared->scale_invs[kGrad];
    if constexpr (Layout::kGeneral) {
      decode<GradForms>(grad, fetch<GradForms>(grad, run_), held_.grad);
      if (task_.prepared->grad_with_blocks != nullptr) {
        apply_block_scales(*task_.prepared->grad_with_blocks, Run{task_.begin + run_.begin, run_.count},
                           held_.grad);
      }
      multiply(held_.grad, scale_inv);
    } else {
      StraightGrads::visit(grad, [&](auto form) {
        using F = decltype(form);
        decode_as<F>(fetch<FormsOf<F::kStorage>>(grad, run_), held_.grad);
        if constexpr (!is_among(F::kStorage, kWideGrads)) multiply(held_.grad, scale_inv);
      });
    }
  }

  // The lanes' addresses are spread evenly, so that they meet every sector that the warp will need.
  FP8OPT_DEVICE void prefetch_next_round() const {
    constexpr int kAhead = kUpdateThreads * kHeld;
    if (static_cast<int>(run_.block() + 1) * kStateBlock + kAhead > task_.count) return;
    const std::uint64_t element = run_.block() * kStateBlock + kAhead + threadIdx.x % kLanesOfBlock * kHeld;
    const auto prefetch = [&](auto forms, const Array& of) {
      using Set = decltype(forms);
      const int bytes = Set::template has_width<2>(of) ? 2 : Set::template has_width<4>(of) ? 4 : 1;
      if (!Set::has_nibbles(of)) ptx::prefetch(of.codes + element * bytes);
      if (Set::template has_remainder<2>(of)) ptx::prefetch(of.extra + element * 2);
      if (Set::template has_remainder<1>(of)) ptx::prefetch(of.extra + element);
    };
    prefetch(GradForms{}, array(kGrad));
    prefetch(Master{}, array(kMaster));
    for_each_slot<~set_of(Storage::root_11)>(
        [&](auto forms, int slot) { prefetch(forms, array(kFirstSlot + slot)); });
  }

  // Packed moments are rounded before the masters move, so their rule works on the codes.
  template <class Rule>
  FP8OPT_DEVICE void advance(const Rule& rule, [[maybe_unused]] const Rounding& rounding) {
    using First = FormSet<Layout::template kSlot<0>>;
    if constexpr ((First::kSet & kPackedStorages) != 0) {
      if (First::is_packed(array(kFirstSlot))) {
        rule.advance_packed(task_.scalars(), run_, rounding, slot_codes_, held_);
        store_words<2>(array(kFirstSlot).codes, run_, slot_codes_[0].words);
        keep_scale(kFirstSlot, slot_codes_[0]);
        keep_scale(kFirstSlot + 1, slot_codes_[1]);
        return;
      }
    }
    for_each_slot<kSlotStorages>([&](auto forms, int slot) {
      decode<decltype(forms)>(array(kFirstSlot + slot), slot_codes_[slot], held_.slots[slot]);
    });
    rule.advance(task_.scalars().step, held_);
  }

  FP8OPT_DEVICE void keep_scale(int index, const Codes<kHeld>& codes) {
    if (threadIdx.x % kLanesOfBlock == 0 && run_.has(0)) {
      task_.new_scales[index][run_.block()] = static_cast<std::uint8_t>(codes.scale_code);
    }
  }

  template <class Set>
  FP8OPT_DEVICE Codes<kHeld> store(int index, const Rounding& rounding, const float (&values)[kHeld],
                                   float amax) {
    const Array to = array(index);
    const Codes<kHeld> codes = store_codes<Set>(to, run_, rounding, values, amax);
    if (Set::has_scales(to)) keep_scale(index, codes);
    return codes;
  }

  // Leaves in held_.master what the weight is the cast of, and returns its amax.
  template <class Rule>
  FP8OPT_DEVICE float store_master([[maybe_unused]] const Rule& rule, Rounding rounding) {
    const Array master = array(kMaster);
    // Whatever the rule made of the padding must not reach a block's scale.
    clear_tail(held_.master, run_);
    const float amax = amax_of(held_.master);
    if (Master::template has_width<1>(master)) rounding.scale = task_.scalars().weight_scale;
    const Codes<kHeld> stored = store<Master>(kMaster, rounding, held_.master, amax);
    if constexpr ((Master::kSet & kScaledStorages) != 0) {
      if (Master::has_scales(master)) {
        decode<FormSet<Master::kSet & kScaledStorages>>(master, stored, held_.master);
        return amax_of(held_.master);
      }
    }
    if constexpr (Rule::kFeedsBack && (Master::kSet & kCoarseMasters) != 0) {
      if (!Layout::kGeneral || task_.scalars().feedback_gain != 0) {
        float values[kHeld];
        decode<FormSet<Master::kSet & kCoarseMasters>>(master, stored, values);
        if (Master::template has_width<1>(master)) multiply(values, task_.prepared->scale_invs[kWeight]);
        rule.feed_back(task_.scalars().step, task_.scalars().feedback_gain, values, held_);
      }
    }
    return amax;
  }

  UpdateTask& task_;
  Run run_;
  Codes<kHeld> slot_codes_[kMaxSlots] = {};
  Held<Layout::kSlots> held_{};
};

}  // namespace fp8opt::detail::gpu
