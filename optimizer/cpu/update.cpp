// A tile is first advanced (decoded, and put through the rule), then committed (encoded). The tile operations
// can do both for any storage, and define the result. Fused kernels take over the arrays that they know.
#include "optimizer/cpu/update.h"

#include <algorithm>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/rule.h"

namespace fp8opt::detail {
namespace {

// Buffers a multiple of 4 KiB apart would share the sets of the cache, and make loads wait for unrelated
// stores.
constexpr int kBufferStride = kFusedTile + 5 * kMostLanes;

constexpr int kLongestRun = 4 * kMostLanes;

bool has(ArraySet set, int array) { return (set >> array & 1) != 0; }

// How far an array's pointers move from one tile to the next.
struct Strides {
  int codes = 0;
  int scales = 0;
  int remainders = 0;
  int values = 0;

  void move(TileArray& array) const {
    array.codes += codes;
    array.scales += scales;
    array.remainders += remainders;
    array.values += values;
  }
};

// For an array that the tile operations decode, which the kernels then take for fp32.
Strides point_at_buffer(TileArray& array, float* buffer) {
  array.codes = bytes_of(buffer);
  array.scales = array.remainders = nullptr;
  array.values = buffer;
  array.is_in_place = false;
  array.scale = 1;
  return {};
}

// Without a buffer, the new values replace the codes.
Strides point_at_tensor(TileArray& array, const TensorRef& tensor, std::int64_t first, float* buffer) {
  const StorageTraits traits = traits_of(tensor.storage());
  array.codes = tensor.codes_at(first);
  array.scales = traits.block != 0 ? tensor.flat_scale_at(first) : nullptr;
  array.remainders = traits.remainder_bytes != 0 ? tensor.remainder_at(first) : nullptr;
  array.values = buffer != nullptr ? buffer : reinterpret_cast<float*>(array.codes);
  array.is_in_place = buffer == nullptr;
  array.scale = tensor.scale_inv != nullptr ? *tensor.scale_inv : 1;
  return {kFusedTile / 8 * format_of(tensor.dtype).bits, traits.block != 0 ? kTileBlocks : 0,
          kFusedTile * traits.remainder_bytes, buffer != nullptr ? 0 : kFusedTile};
}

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
        by_tiles_(((1U << update.array_count_) - 1) & ~(route.fused | route.in_place)) {
    for (int array = 0; array < update.array_count_; ++array) {
      tile_.arrays[array].amax = {};
      float* const buffer = has(route.in_place, array) ? nullptr : buffers_[array];
      strides_[array] =
          has(by_tiles_, array)
              ? point_at_buffer(tile_.arrays[array], buffer)
              : point_at_tensor(tile_.arrays[array], state_of(parameter, array), range.begin, buffer);
    }
    grad_strides_ = route.grad_in_place ? point_at_tensor(tile_.grad, parameter.grad, range.begin, grads_)
                                        : point_at_buffer(tile_.grad, grads_);
    std::ranges::fill(tile_.master_amax, 0);
    tile_.roots = roots_ + kLongestRun;
    tile_.momentum = update.router_.momentum();
    tile_.variance = update.router_.variance();
    tile_.scalars = scalars;
    if (!route.grad_in_place) tile_.scalars.grad_factor = 1;  // the tile operations apply it
    tile_.functor = update.functor_.get();
  }

  void run(Result& result) {
    for (std::int64_t begin = range_.begin; begin < range_.end; begin += kFusedTile) {
      enter({begin, std::min(begin + kFusedTile, range_.end)});
      advance();
      commit(result);
    }
    result.amax_bits = std::max(result.amax_bits, std::ranges::max(tile_.master_amax));
  }

 private:
  void enter(Range elements) {
    elements_ = elements;
    if (elements.begin != range_.begin) {
      for (int array = 0; array < update_.array_count_; ++array) strides_[array].move(tile_.arrays[array]);
      grad_strides_.move(tile_.grad);
    }
    if ((route_.fused & kWeightBit) != 0) tile_.weight = parameter_.weight.codes_at(elements.begin);
    tile_.blocks = static_cast<int>(elements.size() / kStateBlock);
    const Placement placement = parameter_.placement;
#pragma GCC unroll 8
    for (int block = 0; block < kTileBlocks; ++block) {
      tile_.whole_index[block] =
          static_cast<std::uint32_t>(placement.whole_index(elements.begin + block * kStateBlock));
    }
  }

  void advance() {
    if (!route_.grad_in_place) load(parameter_.grad, scalars_.grad_factor, grads_);
    if (route_.take_gradient != nullptr) route_.take_gradient(tile_);
    for (int array = 0; array < update_.array_count_; ++array) {
      if (route_.decode[array] != nullptr) route_.decode[array](tile_, tile_.arrays[array]);
      if (has(by_tiles_, array)) load(state_of(parameter_, array), 1, buffers_[array]);
    }
    if (route_.advance_master != nullptr) return route_.advance_master(tile_);

    update_.rule_kernel_(tile_.functor, scalars_.step, masters(), grads_, buffers_[1], kBufferStride,
                         padded());
    // Whatever the rule made of the padding must not reach a block's scale.
    for (int array = 0; array < update_.array_count_; ++array) {
      std::fill(buffers_[array] + elements_.size(), buffers_[array] + padded(), 0.0F);
    }
  }

  void commit(Result& result) {
    ArraySet left = by_tiles_;
    if (scalars_.feedback_gain != 0 && has(left, kMaster)) {
      feed_back_error();
      left &= ~kMasterBit;
    }
    if (route_.store_own_master != nullptr) route_.store_own_master(tile_);
    for (int array = 0; route_.unmeasured >> array != 0; ++array) {
      if (has(route_.unmeasured, array)) route_.measure(tile_, tile_.arrays[array]);
    }

    // The one point where a tile falls back from its route to the tile operations.
    ArraySet fused = route_.fused;
    if (route_.commit != nullptr && !route_.commit(tile_)) {
      ++result.declined_tiles;
      left |= route_.committed & ~kWeightBit;
      fused &= ~route_.committed;
    }
    for (int array = 0; left >> array != 0; ++array) {
      if (has(left, array)) store(array);
    }
    follow_masters(fused);
  }

  // Writes the weight and raises the amax, unless a kernel has.
  void follow_masters(ArraySet fused) {
    if (parameter_.policy.weight == WeightWrite::with_master && (fused & kWeightBit) == 0) {
      // A kernel does not leave what it stored in the buffer.
      if (has(fused, kMaster)) load(parameter_.master, 1, masters());
      store(parameter_.weight, {.scale = scalars_.weight_scale}, masters());
    }
    if (!has(fused, kMaster) && has_tensor_scale(parameter_)) {
      tile_.master_amax[0] = std::max(tile_.master_amax[0], ops_.amax_bits(masters(), padded()));
    }
  }

  // Stores the weight, and adds what its rounding lost to the momentum.
  void feed_back_error() {
    store(kMaster);
    TensorRef codes = parameter_.master;
    codes.scale_inv = nullptr;  // it is still the last step's
    float* const stored = grads_;
    load(codes, 1 / scalars_.weight_scale, stored);
    const ErrorFeedback feedback{scalars_.feedback_gain};
    update_.feedback_kernel_(&feedback, scalars_.step, masters(), stored, buffers_[1], kBufferStride,
                             padded());
  }

  void store(int array) {
    const bool is_weight = array == kMaster && parameter_.weight_is_master();
    const TileRounding rounding{.scale = is_weight ? scalars_.weight_scale : 1,
                                .stochastic = true,
                                .noise = scalars_.noise,
                                .placement = parameter_.placement,
                                .read_back = array == kMaster};
    store(state_of(parameter_, array), rounding, buffers_[array]);
  }

  void store(const TensorRef& destination, const TileRounding& rounding, float* values) const {
    for_each_tile(elements_, [&](TileSpan span) {
      ops_.store(destination, span, rounding, values + (span.begin - elements_.begin));
    });
  }

  void load(const TensorRef& source, float factor, float* values) const {
    for_each_tile(elements_, [&](TileSpan span) {
      update_.caster_.load(source, span, factor, values + (span.begin - elements_.begin));
    });
  }

  float* masters() const { return tile_.arrays[kMaster].values; }
  int padded() const { return static_cast<int>(round_up(elements_.size(), kStateBlock)); }

  const RangeUpdate& update_;
  const ParameterPlan& parameter_;
  const UpdateScalars& scalars_;
  const TileOps& ops_;
  const UpdateRoute& route_;
  Range range_;
  Range elements_;     // of the tile
  ArraySet by_tiles_;  // decoded and stored by the tile operations
  Strides strides_[kArrays];
  Strides grad_strides_;
  FusedTile tile_;
  alignas(64) float grads_[kBufferStride];
  alignas(64) float roots_[kLongestRun + kBufferStride];
  alignas(64) float buffers_[kArrays][kBufferStride];
};

RangeUpdate::RangeUpdate(InstructionSet instruction_set, const Rule& rule)
    : router_(instruction_set, rule),
      caster_(instruction_set),
      functor_(rule.compiled.functor),
      rule_kernel_(rule.compiled.cpu_kernel(instruction_set)),
      feedback_kernel_(cpu_rule_kernel<ErrorFeedback>(instruction_set)),
      array_count_(1 + static_cast<int>(rule.slots.size())) {}

RangeUpdate::Result RangeUpdate::run(const ParameterPlan& parameter, const UpdateScalars& scalars,
                                     Range range) const {
  FP8OPT_CHECK(range.begin % granule_of(parameter.weight) == 0);
  Result result;
  // The kernels take whole blocks only, so a tensor's last few elements have the empty route.
  const std::int64_t tail = range.end - range.size() % kStateBlock;
  Pass(*this, parameter, scalars, router_.route(parameter, scalars), {range.begin, tail}).run(result);
  if (tail != range.end) Pass(*this, parameter, scalars, {}, {tail, range.end}).run(result);

  // Now the range's masters are complete, and still in the cache.
  if (parameter.policy.weight == WeightWrite::after_range)
    caster_.cast(parameter.master, parameter.weight, range, {});
  return result;
}

}  // namespace fp8opt::detail
