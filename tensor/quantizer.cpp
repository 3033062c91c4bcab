#include "tensor/quantizer.h"

#include <cstring>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

std::size_t checked_history_length(const std::optional<DelayedScaling>& delayed) {
  if (!delayed) return 0;
  if (delayed->margin < 0 || delayed->margin > kMaxDelayedMargin) {
    fail("DelayedScaling::margin is {}; it must be from 0 to {}", delayed->margin, kMaxDelayedMargin);
  }
  if (delayed->history_length < 1 || delayed->history_length > kMaxDelayedHistory) {
    fail("DelayedScaling::history_length is {}; it must be from 1 to {}", delayed->history_length,
         kMaxDelayedHistory);
  }
  return delayed->history_length;
}

bool is_positive_normal(float value) { return is_finite(value) && value >= 0x1p-126F; }

}  // namespace

Quantizer::Quantizer(std::shared_ptr<Device> device, std::optional<DelayedScaling> delayed, float amax_target)
    : device_(std::move(device)),
      delayed_(delayed),
      amax_target_(amax_target),
      state_(device_, std::vector<ScaleState>(1), "a tensor's scale"),
      history_(device_, checked_history_length(delayed), "an amax history") {}

void Quantizer::quantize(const TensorRef& source, const TensorRef& destination,
                         const QuantizeOptions& options) {
  if (options.arrangement.any() && destination.scaling == Scaling::flat_128) {
    fail("a cast to flat_128 scaling can neither transpose nor apply the Hadamard transform");
  }
  CastSettings settings{.stochastic = options.noise.has_value(),
                        .noise = options.noise.value_or(NoiseKey{}),
                        .arrangement = options.arrangement};
  if (options.arrangement.transpose) settings.arrangement.matrix_rows = destination.cols;
  if (destination.scale_inv != nullptr) {
    auto kind = ScaleTask::Kind::reset;
    if (takes_tensor_scale(destination.dtype, destination.scaling)) {
      if (!delayed_ || options.record) measure(source, settings.arrangement);
      if (!delayed_) reduce(options.ranks);
      kind = delayed_ ? ScaleTask::Kind::keep : ScaleTask::Kind::fit;
      settings.scale = &state_.data()->scale;
    }
    device_->run(task(kind, destination));
  }
  device_->cast(source, destination, source.all(), settings);
}

void Quantizer::advance(DType dtype, AmaxRanks ranks) {
  if (!delayed_) return;
  reduce(ranks);
  device_->run(task(ScaleTask::Kind::advance, {.dtype = dtype}));
}

std::string Quantizer::save() const {
  if (!delayed_) return {};
  std::string bytes(sizeof(ScaleState) + history_.size() * sizeof(float), '\0');
  device_->download(bytes.data(), state_.data(), sizeof(ScaleState));
  device_->download(bytes.data() + sizeof(ScaleState), history_.data(), history_.size() * sizeof(float));
  return bytes;
}

void Quantizer::load(const std::string& bytes) {
  const std::size_t expected = delayed_ ? sizeof(ScaleState) + history_.size() * sizeof(float) : 0;
  if (bytes.size() != expected) {
    fail("the saved amax history has {} bytes, but a history of length {} takes {}", bytes.size(),
         history_.size(), expected);
  }
  if (!delayed_) return;
  ScaleState state;
  std::memcpy(&state, bytes.data(), sizeof state);
  if (!is_positive_normal(state.scale) || state.updates < 0 || state.updates > kMaxElements ||
      state.amax_bits >> 31 != 0) {
    fail("the saved amax history is damaged: scale {}, amax {}, {} updates", state.scale,
         scalar::to_float(state.amax_bits), state.updates);
  }
  state_.write(0, state);
  device_->upload(history_.data(), bytes.data() + sizeof state, history_.size() * sizeof(float));
}

void Quantizer::copy_from(const Quantizer& other) {
  device_->copy(state_.data(), other.state_.data(), sizeof(ScaleState));
  device_->copy(history_.data(), other.history_.data(), history_.size() * sizeof(float));
}

void Quantizer::measure(const TensorRef& source, Arrangement arrangement) {
  if (source.size() == 0) return;
  if (arrangement.hadamard) {
    device_->arranged_amax(source, arrangement, &state_.data()->amax_bits);
  } else {
    device_->amax(source, source.all(), &state_.data()->amax_bits);
  }
}

void Quantizer::reduce(AmaxRanks ranks) {
  if (ranks.communicator != nullptr) ranks.communicator->max(&state_.data()->amax_bits, 1, ranks.stream);
}

ScaleTask Quantizer::task(ScaleTask::Kind kind, const TensorRef& destination) const {
  return {.kind = kind,
          .scaling = destination.scaling,
          .target = amax_target_ != 0 ? amax_target_ : default_amax_target(destination.dtype),
          .delayed = delayed_.value_or(DelayedScaling{}),
          .state = state_.data(),
          .history = history_.data(),
          .scale_inv = destination.scale_inv};
}

}  // namespace fp8opt::detail
