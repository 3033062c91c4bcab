// A tile is first advanced (decoded, and put through the rule), then committed (encoded). The tile operations
// can do both for any formats, and define the result. Fused kernels take over the streams that they know.
#include "optimizer/cpu/update.h"

#include <algorithm>
#include <array>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/rule.h"
#include "optimizer/cpu/fused.h"

namespace fp8opt::detail {
namespace {

constexpr int kMaster = 0;  // the slots follow it
constexpr int kStreams = 1 + kMaxSlots;

int first_slot_of(const Rule& rule, SlotKind kind) {
  const auto slot = std::ranges::find(rule.slots, kind, &Slot::kind);
  return slot == rule.slots.end() ? -1 : static_cast<int>(slot - rule.slots.begin());
}

// Then a beta times a block's scale is never subnormal, and the fused kernel may multiply them first.
bool folds_into_scale(float beta) { return beta == 0 || beta >= 0x1p-20F; }

struct alignas(64) Tile {
  float buffers[kStreams][kTile];
  FusedTile fused;
  float* values[kStreams];  // the buffers, or fp32 state itself
  TileSpan span;
  bool has_maxima;
};

// Where a stream's elements are.
struct Cursor {
  std::uint8_t* codes = nullptr;
  std::uint8_t* scales = nullptr;
  std::int64_t begin = 0;
  int bits = 0;

  Cursor() = default;
  Cursor(const TensorRef& tensor, std::int64_t first)
      : codes(tensor.codes_at(first)),
        scales(tensor.scaling == Scaling::flat_128 ? tensor.flat_scale_at(first) : nullptr),
        begin(first),
        bits(format_of(tensor.dtype).bits) {}

  std::uint8_t* codes_at(std::int64_t element) const { return codes + ((element - begin) * bits >> 3); }
  std::uint8_t* scales_at(std::int64_t element) const {
    return scales == nullptr ? nullptr : scales + (element - begin) / kStateBlock;
  }
};

}  // namespace

// The update of one range.
class RangeUpdate::Task {
 public:
  Task(const RangeUpdate& updater, const ParameterPlan& parameter, const UpdateScalars& scalars, Range range);

  void advance(Tile& tile, TileSpan span);
  void commit(Tile& tile);

  std::uint32_t amax_bits() const { return std::ranges::max(amax_.bits); }

 private:
  const TensorRef& state(int stream) const {
    return stream == kMaster ? parameter_.master : parameter_.slots[stream - 1];
  }
  bool is_fused(int stream) const { return (fused_streams_ >> stream & 1) != 0; }

  void describe(Tile& tile) const;
  void advance_fused(Tile& tile);
  void advance_by_stages(Tile& tile);
  void store(Tile& tile, int stream) const;
  void feed_back_error(Tile& tile);

  const RangeUpdate& updater_;
  const ParameterPlan& parameter_;
  const UpdateScalars& scalars_;
  const TileOps& ops_;

  std::array<int, kFusedStreams> stream_of_;  // which stream each of the kernels' is; -1 for none
  Cursor cursors_[kFusedStreams];
  Cursor grad_;
  Cursor weight_;
  bool writes_weight_;
  bool grad_in_place_;
  unsigned fused_streams_ = 0;  // a bit for each that the kernels decode and store
  bool weight_fused_ = false;
  FusedKernels kernels_;
  LaneMaxima amax_;
  alignas(64) float grads_[kTile];
};

RangeUpdate::Task::Task(const RangeUpdate& updater, const ParameterPlan& parameter,
                        const UpdateScalars& scalars, Range range)
    : updater_(updater),
      parameter_(parameter),
      scalars_(scalars),
      ops_(updater.caster_.tiles()),
      stream_of_{kMaster, updater.momentum_slot_ < 0 ? -1 : 1 + updater.momentum_slot_,
                 updater.variance_slot_ < 0 ? -1 : 1 + updater.variance_slot_},
      grad_(parameter.grad, range.begin),
      weight_(parameter.weight, range.begin),
      writes_weight_(!parameter.weight_is_master && !has_blocks(parameter.weight.scaling) &&
                     written_in_update(parameter)),
      grad_in_place_(grad_.bits >= 16 && !has_blocks(parameter.grad.scaling) &&
                     (parameter.grad.scale_inv == nullptr || *parameter.grad.scale_inv == 1)) {
  constexpr Storage kFloats = plain_storage(DType::f32);
  constexpr StorageSet kFused[] = {kFusedMasters, kFusedMomenta, kFusedVariances};
  FusedFormats formats{
      grad_in_place_ ? parameter.grad.storage() : kFloats, {kFloats, kFloats, kFloats}, false};
  for (int i = 0; i < kFusedStreams; ++i) {
    if (stream_of_[i] < 0) continue;
    cursors_[i] = {state(stream_of_[i]), range.begin};
    if (is_among(state(stream_of_[i]).storage(), kFused[i])) {
      formats.state[i] = state(stream_of_[i]).storage();
      fused_streams_ |= 1U << stream_of_[i];
    } else {
      cursors_[i].scales = nullptr;
    }
  }
  formats.writes_weight = weight_fused_ = writes_weight_ && is_fused(kMaster) &&
                                          parameter.weight.dtype == DType::e4m3 &&
                                          parameter.weight.scaling == Scaling::tensor_pow2;
  kernels_ = fused_kernels(updater.instruction_set_, formats);
  if (!updater.is_adamw_ || !folds_into_scale(scalars.step.beta1) || !folds_into_scale(scalars.step.beta2)) {
    kernels_.advance = nullptr;
  }
}

void RangeUpdate::Task::describe(Tile& tile) const {
  const std::int64_t begin = tile.span.begin;
  FusedTile& fused = tile.fused;
#pragma GCC unroll 3
  for (int i = 0; i < kFusedStreams; ++i) {
    fused.streams[i] = {cursors_[i].codes_at(begin), cursors_[i].scales_at(begin),
                        tile.values[std::max(stream_of_[i], 0)]};
  }
  fused.grad = grad_.codes_at(begin);
  fused.weight = weight_.codes_at(begin);
  fused.blocks = tile.span.count / kStateBlock;
  const Placement placement = parameter_.placement;
#pragma GCC unroll 4
  for (int block = 0; block < kTileBlocks; ++block) {
    fused.whole_index[block] = static_cast<std::uint32_t>(placement.whole_index(begin + block * kStateBlock));
  }
}

void RangeUpdate::Task::advance(Tile& tile, TileSpan span) {
  tile.span = span;
#pragma GCC unroll 4
  for (int stream = 0; stream < kStreams; ++stream) tile.values[stream] = tile.buffers[stream];
  describe(tile);
  tile.has_maxima = kernels_.advance != nullptr && span.count % kStateBlock == 0;
  if (tile.has_maxima) {
    advance_fused(tile);
  } else {
    advance_by_stages(tile);
  }
}

void RangeUpdate::Task::advance_fused(Tile& tile) {
  if (!grad_in_place_) {
    updater_.caster_.load(parameter_.grad, tile.span, 1, grads_);
    tile.fused.grad = reinterpret_cast<const std::uint8_t*>(grads_);
  }
#pragma GCC unroll 3
  for (int stream = 0; stream < kFusedStreams; ++stream) {
    TileStream& fused = tile.fused.streams[stream];
    if (cursors_[stream].bits == 32) {
      fused.values = tile.values[stream] = reinterpret_cast<float*>(fused.codes);
    } else if (fused.scales == nullptr) {
      ops_.load(state(stream), tile.span, 1, fused.values);
      fused.codes = reinterpret_cast<std::uint8_t*>(fused.values);
    }
  }
  kernels_.advance(tile.fused, scalars_);
}

void RangeUpdate::Task::advance_by_stages(Tile& tile) {
  const TileSpan span = tile.span;
  updater_.caster_.load(parameter_.grad, span, scalars_.grad_factor, grads_);
  const bool fused = kernels_.decode != nullptr && span.count % kStateBlock == 0;
  if (fused) kernels_.decode(tile.fused);
  for (int stream = 0; stream <= updater_.slot_count_; ++stream) {
    if (!fused || !is_fused(stream)) ops_.load(state(stream), span, 1, tile.values[stream]);
  }
  updater_.rule_kernel_(updater_.functor_.get(), scalars_.step, tile.values[kMaster], grads_, tile.values[1],
                        kTile, span.padded());
  if (span.count == span.padded()) return;
  // Whatever the rule made of the padding must not reach a block's scale.
  for (int stream = 0; stream <= updater_.slot_count_; ++stream) {
    std::fill(tile.values[stream] + span.count, tile.values[stream] + span.padded(), 0.0F);
  }
}

void RangeUpdate::Task::store(Tile& tile, int stream) const {
  const bool is_weight = stream == kMaster && parameter_.weight_is_master;
  const TileRounding rounding{.scale = is_weight ? scalars_.weight_scale : 1,
                              .stochastic = true,
                              .noise = scalars_.noise,
                              .placement = parameter_.placement,
                              .read_back = stream == kMaster && !is_weight};
  ops_.store(state(stream), tile.span, rounding, tile.values[stream]);
}

void RangeUpdate::Task::feed_back_error(Tile& tile) {
  TensorRef codes = parameter_.master;
  codes.scale_inv = nullptr;  // it is still the last step's
  float* const stored = grads_;
  ops_.load(codes, tile.span, 1 / scalars_.weight_scale, stored);
  const ErrorFeedback feedback{scalars_.feedback_gain};
  updater_.feedback_kernel_(&feedback, scalars_.step, tile.values[kMaster], stored, tile.values[1], kTile,
                            tile.span.padded());
  tile.has_maxima = false;
}

void RangeUpdate::Task::commit(Tile& tile) {
  const TileSpan span = tile.span;
  const bool feeds_back = scalars_.feedback_gain != 0;
  if (feeds_back) {
    store(tile, kMaster);
    feed_back_error(tile);
  }

  bool fused = kernels_.commit != nullptr && span.count % kStateBlock == 0;
  if (fused && !tile.has_maxima) kernels_.maxima(tile.fused);
  fused = fused && kernels_.commit(tile.fused, scalars_, amax_);
  for (int stream = feeds_back ? kMaster + 1 : kMaster; stream <= updater_.slot_count_; ++stream) {
    const bool in_place = tile.values[stream] != tile.buffers[stream];
    if (!in_place && !(fused && is_fused(stream))) store(tile, stream);
  }

  float* masters = tile.values[kMaster];
  const bool master_fused = fused && is_fused(kMaster);
  if (writes_weight_ && !(master_fused && weight_fused_)) {
    if (master_fused) ops_.load(parameter_.master, span, 1, masters);
    ops_.store(parameter_.weight, span, {.scale = scalars_.weight_scale}, masters);
  }
  if (!master_fused && has_tensor_scale(parameter_)) {
    amax_.bits[0] = std::max(amax_.bits[0], ops_.amax_bits(masters, span.padded()));
  }
}

RangeUpdate::RangeUpdate(InstructionSet instruction_set, const Rule& rule)
    : instruction_set_(instruction_set),
      caster_(instruction_set),
      functor_(rule.compiled.functor),
      rule_kernel_(rule.compiled.cpu_kernel(instruction_set)),
      feedback_kernel_(cpu_rule_kernel<ErrorFeedback>(instruction_set)),
      is_adamw_(is_built_in_adamw(rule)),
      slot_count_(static_cast<int>(rule.slots.size())),
      momentum_slot_(first_slot_of(rule, SlotKind::momentum)),
      variance_slot_(first_slot_of(rule, SlotKind::variance)) {}

std::uint32_t RangeUpdate::update(const ParameterPlan& parameter, const UpdateScalars& scalars,
                                  Range range) const {
  Task task(*this, parameter, scalars, range);
  // A tile is committed after the next is advanced, which hides the latency of its maxima.
  Tile tiles[2];
  int count = 0;
  for_each_tile(range, [&](TileSpan span) {
    task.advance(tiles[count % 2], span);
    if (++count > 1) task.commit(tiles[count % 2]);
  });
  if (count > 0) task.commit(tiles[(count - 1) % 2]);

  // Blocks of weights span rows, so they are cast once the range's masters are complete and still in the
  // cache.
  if (has_blocks(parameter.weight.scaling) && written_in_update(parameter) && !parameter.weight_is_master) {
    caster_.cast(parameter.master, parameter.weight, range, {});
  }
  return task.amax_bits();
}

}  // namespace fp8opt::detail
