// A tile is first advanced (decoded, and put through the rule), then committed (encoded). The tile operations
// can do both for any storage, and define the result. Fused kernels take over the arrays that they know.
#include "optimizer/cpu/update.h"

#include <algorithm>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/rule.h"

namespace fp8opt::detail {
namespace {

constexpr int kMaster = 0;
constexpr int kArrays = 1 + kMaxSlots;

bool has(ArraySet set, int array) { return (set >> array & 1) != 0; }

const TensorRef& state_of(const ParameterPlan& parameter, int array) {
  return array == kMaster ? parameter.master : parameter.slots[array - 1];
}

int first_array_of(const Rule& rule, SlotKind kind) {
  const auto slot = std::ranges::find(rule.slots, kind, &Slot::kind);
  return slot == rule.slots.end() ? -1 : 1 + static_cast<int>(slot - rule.slots.begin());
}

// Then a beta times a block's scale is never subnormal, and the fused kernel may multiply them first.
bool folds_into_scale(float beta) { return beta == 0 || beta >= 0x1p-20F; }

struct alignas(64) Tile {
  float buffers[kArrays][kTile];
  FusedTile fused;
  float* values[kArrays];  // the buffers, or fp32 state itself
  TileSpan span;
};

// Where an array's elements are, from the start of a range.
struct Cursor {
  std::uint8_t* codes = nullptr;
  std::uint8_t* scales = nullptr;
  int bits = 0;

  Cursor() = default;
  Cursor(const TensorRef& tensor, std::int64_t first, bool with_scales = false)
      : codes(tensor.codes_at(first)),
        scales(with_scales ? tensor.flat_scale_at(first) : nullptr),
        bits(format_of(tensor.dtype).bits) {}

  std::uint8_t* codes_at(std::size_t offset) const { return codes + offset * bits / 8; }
  std::uint8_t* scales_at(std::size_t offset) const {
    return scales == nullptr ? nullptr : scales + offset / kStateBlock;
  }
};

}  // namespace

// Takes one range along one route.
class RangeUpdate::Pass {
 public:
  Pass(const RangeUpdate& update, const ParameterPlan& parameter, const UpdateScalars& scalars,
       const UpdateRoute& route, Range range)
      : update_(update),
        parameter_(parameter),
        scalars_(scalars),
        ops_(update.caster_.tiles()),
        route_(route),
        range_(range),
        grad_(parameter.grad, range.begin),
        weight_(parameter.weight, range.begin) {
    for (int i = 0; i < kFusedArrays; ++i) {
      const int array = update.array_of_[i];
      if (array >= 0) cursors_[i] = {state_of(parameter, array), range.begin, has(route.fused, array)};
    }
  }

  void run(Result& result) {
    // A tile is committed after the next is advanced, which hides the latency of its maxima.
    Tile tiles[2];
    int count = 0;
    for_each_tile(range_, [&](TileSpan span) {
      advance(tiles[count % 2], span);
      if (++count > 1) commit(tiles[count % 2], result);
    });
    if (count > 0) commit(tiles[(count - 1) % 2], result);
    result.amax_bits = std::max(result.amax_bits, std::ranges::max(amax_.bits));
  }

 private:
  void advance(Tile& tile, TileSpan span) {
    tile.span = span;
#pragma GCC unroll 4
    for (int array = 0; array < kArrays; ++array) tile.values[array] = tile.buffers[array];

    const std::int64_t offset = span.begin - range_.begin;
    FusedTile& fused = tile.fused;
#pragma GCC unroll 3
    for (int i = 0; i < kFusedArrays; ++i) {
      fused.arrays[i] = {cursors_[i].codes_at(offset), cursors_[i].scales_at(offset),
                         tile.values[std::max(update_.array_of_[i], 0)]};
    }
    fused.grad = grad_.codes_at(offset);
    fused.weight = weight_.codes_at(offset);
    fused.blocks = span.count / kStateBlock;
    const Placement placement = parameter_.placement;
#pragma GCC unroll 4
    for (int block = 0; block < kTileBlocks; ++block) {
      fused.whole_index[block] =
          static_cast<std::uint32_t>(placement.whole_index(span.begin + block * kStateBlock));
    }

    if (route_.kernels.advance != nullptr) {
      advance_fused(tile);
    } else {
      advance_by_stages(tile);
    }
  }

  // AdamW's arrays are the kernels', in the same order.
  void advance_fused(Tile& tile) {
    if (!route_.grad_in_place) {
      update_.caster_.load(parameter_.grad, tile.span, 1, grads_);
      tile.fused.grad = reinterpret_cast<const std::uint8_t*>(grads_);
    }
#pragma GCC unroll 3
    for (int array = 0; array < kFusedArrays; ++array) {
      TileArray& fused = tile.fused.arrays[array];
      if (has(route_.in_place, array)) {
        fused.values = tile.values[array] = reinterpret_cast<float*>(fused.codes);
      } else if (!has(route_.fused, array)) {
        ops_.load(state_of(parameter_, array), tile.span, 1, fused.values);
        fused.codes = reinterpret_cast<std::uint8_t*>(fused.values);
      }
    }
    route_.kernels.advance(tile.fused, scalars_);
  }

  void advance_by_stages(Tile& tile) {
    const TileSpan span = tile.span;
    update_.caster_.load(parameter_.grad, span, scalars_.grad_factor, grads_);
    if (route_.fused != 0) route_.kernels.decode(tile.fused);
    for (int array = 0; array < update_.array_count_; ++array) {
      if (!has(route_.fused, array)) ops_.load(state_of(parameter_, array), span, 1, tile.values[array]);
    }
    update_.rule_kernel_(update_.functor_.get(), scalars_.step, tile.values[kMaster], grads_, tile.values[1],
                         kTile, span.padded());
    if (span.count == span.padded()) return;
    // Whatever the rule made of the padding must not reach a block's scale.
    for (int array = 0; array < update_.array_count_; ++array) {
      std::fill(tile.values[array] + span.count, tile.values[array] + span.padded(), 0.0F);
    }
  }

  void commit(Tile& tile, Result& result) {
    const bool feeds_back = scalars_.feedback_gain != 0;
    if (feeds_back) feed_back_error(tile);

    ArraySet stored = route_.in_place | (feeds_back ? kMasterBit : 0);
    if (route_.fused != 0) {
      if (feeds_back || route_.kernels.advance == nullptr) route_.kernels.maxima(tile.fused);
      // The one point where a tile falls back from its route to the tile operations.
      if (route_.kernels.commit(tile.fused, scalars_, amax_)) {
        stored |= route_.fused;
      } else {
        ++result.declined_tiles;
      }
    }
    store_all_but(stored, tile);
  }

  void store_all_but(ArraySet stored, Tile& tile) {
    for (int array = 0; array < update_.array_count_; ++array) {
      if (!has(stored, array)) store(tile, array);
    }
    // A kernel that stores the masters raises their amax, but does not leave what it stored in the buffer.
    const bool by_kernel = has(stored & route_.fused, kMaster);
    float* const masters = tile.values[kMaster];
    if (parameter_.policy.weight == WeightWrite::with_master && (stored & kWeightBit) == 0) {
      if (by_kernel) ops_.load(parameter_.master, tile.span, 1, masters);
      ops_.store(parameter_.weight, tile.span, {.scale = scalars_.weight_scale}, masters);
    }
    if (!by_kernel && has_tensor_scale(parameter_)) {
      amax_.bits[0] = std::max(amax_.bits[0], ops_.amax_bits(masters, tile.span.padded()));
    }
  }

  void store(Tile& tile, int array) const {
    const bool is_weight = array == kMaster && parameter_.weight_is_master();
    const TileRounding rounding{.scale = is_weight ? scalars_.weight_scale : 1,
                                .stochastic = true,
                                .noise = scalars_.noise,
                                .placement = parameter_.placement,
                                .read_back = array == kMaster};
    ops_.store(state_of(parameter_, array), tile.span, rounding, tile.values[array]);
  }

  // Stores the weight, and adds what its rounding lost to the momentum.
  void feed_back_error(Tile& tile) {
    store(tile, kMaster);
    TensorRef codes = parameter_.master;
    codes.scale_inv = nullptr;  // it is still the last step's
    float* const stored = grads_;
    ops_.load(codes, tile.span, 1 / scalars_.weight_scale, stored);
    const ErrorFeedback feedback{scalars_.feedback_gain};
    update_.feedback_kernel_(&feedback, scalars_.step, tile.values[kMaster], stored, tile.values[1], kTile,
                             tile.span.padded());
  }

  const RangeUpdate& update_;
  const ParameterPlan& parameter_;
  const UpdateScalars& scalars_;
  const TileOps& ops_;
  UpdateRoute route_;
  Range range_;
  Cursor cursors_[kFusedArrays];
  Cursor grad_;
  Cursor weight_;
  LaneMaxima amax_;
  alignas(64) float grads_[kTile];
};

RangeUpdate::RangeUpdate(InstructionSet instruction_set, const Rule& rule)
    : instruction_set_(instruction_set),
      caster_(instruction_set),
      functor_(rule.compiled.functor),
      rule_kernel_(rule.compiled.cpu_kernel(instruction_set)),
      feedback_kernel_(cpu_rule_kernel<ErrorFeedback>(instruction_set)),
      is_adamw_(rule.compiled.cpu_kernel == cpu_rule_kernel<AdamRule<true>>),
      array_count_(1 + static_cast<int>(rule.slots.size())),
      array_of_{kMaster, first_array_of(rule, SlotKind::momentum), first_array_of(rule, SlotKind::variance)} {
}

UpdateRoute RangeUpdate::route(const ParameterPlan& parameter, const UpdateScalars& scalars) const {
  UpdateRoute route;
  FusedFormats formats;
  for (int i = 0; i < kFusedArrays; ++i) {
    if (array_of_[i] < 0) continue;
    const Storage storage = state_of(parameter, array_of_[i]).storage();
    if (storage == Storage::f32) route.in_place |= 1U << array_of_[i];
    if (!is_among(storage, kFusedState[i])) continue;
    route.fused |= 1U << array_of_[i];
    formats.state[i] = storage;
  }
  formats.writes_weight = has(route.fused, kMaster) && parameter.policy.weight == WeightWrite::with_master &&
                          parameter.weight.dtype == DType::e4m3 &&
                          parameter.weight.scaling == Scaling::tensor_pow2;
  if (formats.writes_weight) route.fused |= kWeightBit;

  const TensorRef& grad = parameter.grad;
  route.grad_in_place = is_among(grad.storage(), kFusedGrads | set_of(Storage::f32)) &&
                        (grad.scale_inv == nullptr || *grad.scale_inv == 1);
  if (route.grad_in_place) formats.grad = grad.storage();
  formats.is_adamw =
      is_adamw_ && folds_into_scale(scalars.step.beta1) && folds_into_scale(scalars.step.beta2);

  route.kernels = fused_kernels(instruction_set_, formats);
  if (route.kernels.advance == nullptr) route.in_place = 0;
  if (route.kernels.commit == nullptr) route.fused = 0;
  return route;
}

RangeUpdate::Result RangeUpdate::run(const ParameterPlan& parameter, const UpdateScalars& scalars,
                                     Range range) const {
  FP8OPT_CHECK(range.begin % granule_of(parameter.weight) == 0);
  Result result;
  // The kernels take whole blocks only, so a tensor's last few elements have the empty route.
  const std::int64_t tail = range.end - range.size() % kStateBlock;
  Pass(*this, parameter, scalars, route(parameter, scalars), {range.begin, tail}).run(result);
  if (tail != range.end) Pass(*this, parameter, scalars, {}, {tail, range.end}).run(result);

  // Now the range's masters are complete, and still in the cache.
  if (parameter.policy.weight == WeightWrite::after_range)
    caster_.cast(parameter.master, parameter.weight, range, {});
  return result;
}

}  // namespace fp8opt::detail
