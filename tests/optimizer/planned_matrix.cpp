#include "tests/optimizer/planned_matrix.h"

#include <cmath>
#include <cstring>

#include "runtime/config/names.h"
#include "tensor/cpu/processor.h"

namespace fp8opt::test {
namespace {

constexpr std::int64_t kPlannedSide = 128;

Bytes bytes_at(const void* data, std::int64_t count) {
  const auto* const bytes = static_cast<const std::uint8_t*>(data);
  return {bytes, bytes + count};
}

Bytes codes_with_one_nan(const detail::TensorRef& tensor) {
  if (tensor.dtype != DType::f32)
    return bytes_at(tensor.data, detail::code_bytes(tensor.dtype, tensor.size()));
  std::vector<float> values(tensor.size());
  std::memcpy(values.data(), tensor.data, values.size() * sizeof(float));
  for (float& value : values) value = std::isnan(value) ? NAN : value;
  return bytes_at(values.data(), detail::code_bytes(DType::f32, tensor.size()));
}

}  // namespace

std::string Mix::name() const {
  return std::string(detail::name_of(state)) + " state, " + std::string(detail::name_of(weight)) +
         " weights, " + std::string(detail::kOptimizerNames.name(optimizer.type)) +
         (optimizer.momentum != 0 ? " with momentum" : "");
}

PlannedMatrix::PlannedMatrix(const Mix& mix, const std::vector<float>& masters, float scale,
                             InstructionSet instruction_set)
    : scalars{detail::rule_step({.lr = 1e-3, .weight_decay = 0.1}, 3, true), 0.75F, 1, {}, 0},
      device_(detail::make_cpu_device({.threads = 1})),
      algorithm_(mix.optimizer),
      update_(detail::Processor({.threads = 1, .instruction_set = instruction_set}).instruction_set(),
              algorithm_.rule()),
      weights_(masters.size()),
      grads_(masters.size()),
      block_scales_(masters.size()),
      weight_scale_inv_(1 / scale) {
  const bool has_scale = detail::takes_tensor_scale(mix.weight, mix.scaling) && mix.weight != DType::f16;
  plan().weight = {.data = weights_.data(),
                   .scale_inv = has_scale ? &weight_scale_inv_ : nullptr,
                   .block_scales = block_scales_.data(),
                   .rows = 1,
                   .cols = std::ssize(masters),
                   .dtype = mix.weight,
                   .scaling = mix.scaling};
  plan().owned = plan().weight.all();
  detail::StateLayout layout =
      detail::state_layout(mix.state, mix.weight, {kPlannedSide, kPlannedSide}, algorithm_.slots(), false);
  layout.is_adam = algorithm_.is_adam();
  arena_ = {device_, plans_, {layout}};
  if (has_scale) scalars.weight_scale = scale;
  if (plan().policy.feeds_back_error) scalars.feedback_gain = -111;

  const bool is_scaled_weight = has_scale && plan().weight_is_master();
  device_->cast(detail::float_ref(masters.data(), plan().weight, plan().owned), plan().master, plan().owned,
                {.scale = is_scaled_weight ? &scale : nullptr});
  set_grad(DType::bf16, masters);
}

void PlannedMatrix::set_grad(DType dtype, const std::vector<float>& values, float scale_inv) {
  detail::TensorRef& grad = plan().grad;
  grad = {.data = grads_.data(), .rows = 1, .cols = std::ssize(grads_), .dtype = dtype};
  device_->cast(detail::float_ref(values.data(), grad, plan().owned), grad, plan().owned, {});
  grad_scale_inv_ = scale_inv;
  grad.scale_inv = &grad_scale_inv_;
}

detail::RangeUpdate::Result PlannedMatrix::step() {
  scalars.noise = detail::noise_key(1, 2, scalars.noise.offset);
  const detail::RangeUpdate::Result result = update_.run(plan(), scalars, plan().owned);
  weight_scale_inv_ = 1 / scalars.weight_scale;
  return result;
}

std::vector<Bytes> PlannedMatrix::stored() const {
  const detail::ParameterPlan& parameter = plans_[0];
  std::vector<Bytes> all{codes_with_one_nan(parameter.weight)};
  for (int array = 0; array <= std::ssize(algorithm_.slots()); ++array) {
    const detail::TensorRef& state = detail::state_of(parameter, array);
    const detail::StoredBytes bytes = detail::stored_bytes(state.storage(), state.size());
    all.push_back(codes_with_one_nan(state));
    all.push_back(bytes_at(state.block_scales, bytes.scales));
    all.push_back(bytes_at(state.remainder, bytes.remainders));
  }
  return all;
}

}  // namespace fp8opt::test
