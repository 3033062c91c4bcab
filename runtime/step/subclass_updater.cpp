#include "runtime/step/subclass_updater.h"

#include "base/text.h"
#include "fp8opt/detail/optimizer/weight_scale.h"

namespace fp8opt::detail {

SubclassUpdater::SubclassUpdater(const Algorithm& algorithm, Range segment, const EngineSetup& setup,
                                 const ParameterTable& table, StepState& state, Engine& engine)
    : algorithm_(algorithm), segment_(segment), setup_(setup), state_(state), engine_(engine) {
  constexpr std::string_view kPurpose = "the fp32 gradients of an Optimizer subclass";
  constexpr std::int64_t kFloatsPerLine = 16;
  std::int64_t total = 0;
  for (std::int64_t index = segment.begin; index < segment.end; ++index) {
    total += round_up(setup.parameters[index].weight.size(), kFloatsPerLine);
  }
  grads_ = Buffer<float>(setup.device, total, kPurpose);

  const std::vector<GroupState> groups = configured_groups(state.config());
  std::vector<float*> grad_of_plan(segment.end);
  float* next_grad = grads_.data();
  for (std::int64_t index = segment.begin; index < segment.end; ++index) {
    const Parameter& parameter = table.trained()[index]->parameter;
    const ParameterPlan& plan = setup.parameters[index];
    FP8OPT_CHECK(plan.master.storage() == Storage::f32);  // and so are its slots
    OptimizerTensor tensor{.name = parameter.name,
                           .shape = parameter.shape,
                           .size = plan.weight.size(),
                           .group = parameter.group,
                           .grad = next_grad,
                           .hyperparameters = groups[plan.group].base};
    for (std::size_t slot = 0; slot < algorithm.slots().size(); ++slot) {
      tensor.slots.push_back(static_cast<float*>(plan.slots[slot].data));
    }
    grad_of_plan[index] = next_grad;
    next_grad += round_up(tensor.size, kFloatsPerLine);
    tensors_.push_back(std::move(tensor));
  }
  grad_of_plan_ = Buffer(setup.device, grad_of_plan, kPurpose);
}

void SubclassUpdater::attach() {
  for (std::int64_t index = segment_.begin; index < segment_.end; ++index) {
    tensors_[index - segment_.begin].master = static_cast<float*>(setup_.parameters[index].master.data);
  }
  algorithm_.subclass()->attach(tensors_, setup_.context);
}

void SubclassUpdater::update(Range parameters) {
  if (state_.scalars().applying == 0) return;
  engine_.unscale_gradients(parameters, grad_of_plan_.data());

  std::vector<ParameterState> states = state_.parameters();
  const std::vector<GroupState> groups = state_.groups();
  for (std::int64_t index = segment_.begin; index < segment_.end; ++index) {
    OptimizerTensor& tensor = tensors_[index - segment_.begin];
    tensor.has_grad =
        index >= parameters.begin && index < parameters.end && states[index].change == Change::updated;
    tensor.t = states[index].updates;
    tensor.hyperparameters = groups[setup_.parameters[index].group].current;
  }

  state_.set_broken(fmt::format("optimizer {} threw in the middle of a step", quote(algorithm_.name())));
  algorithm_.subclass()->step(tensors_, setup_.context);
  state_.set_broken({});

  for (std::int64_t index = parameters.begin; index < parameters.end; ++index) {
    if (states[index].change != Change::updated) continue;
    states[index].change = Change::master_only;
    const ParameterPlan& plan = setup_.parameters[index];
    if (!has_tensor_scale(plan) || plan.owned.empty()) continue;
    setup_.device->amax(plan.master, plan.owned, setup_.plan.weight_amax + plan.amax_slot);
  }
  state_.write_parameters(states);
}

}  // namespace fp8opt::detail
