#include "runtime/whole_tensor_step.h"

#include "base/text.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

WholeTensorStep::WholeTensorStep(const Runtime& runtime) {
  constexpr std::string_view kPurpose = "the fp32 gradients of an Optimizer subclass";
  constexpr std::int64_t kFloatsPerLine = 16;
  std::int64_t total = 0;
  for (const ParameterPlan& plan : runtime.plans) total += round_up(plan.weight.size(), kFloatsPerLine);
  grads_ = Buffer<float>(runtime.device, total, kPurpose);

  const std::vector<GroupState> groups = runtime.configured_groups();
  std::vector<float*> grad_of_plan;
  float* next_grad = grads_.data();
  for (const int entry : runtime.entry_of_plan) {
    const Parameter& parameter = runtime.table.entries[entry].parameter;
    const ParameterPlan& plan = runtime.plans[tensors_.size()];
    OptimizerTensor tensor{.name = parameter.name,
                           .shape = parameter.shape,
                           .size = plan.weight.size(),
                           .group = parameter.group,
                           .grad = next_grad,
                           .hyperparameters = groups[plan.group].base};
    for (std::size_t slot = 0; slot < runtime.slot_names.size(); ++slot) {
      tensor.slots.push_back(static_cast<float*>(plan.slots[slot].data));
    }
    grad_of_plan.push_back(next_grad);
    next_grad += round_up(tensor.size, kFloatsPerLine);
    tensors_.push_back(std::move(tensor));
  }
  grad_of_plan_ = Buffer(runtime.device, grad_of_plan, kPurpose);
}

void WholeTensorStep::attach(const Runtime& runtime) {
  for (std::size_t index = 0; index < tensors_.size(); ++index)
    tensors_[index].master = static_cast<float*>(runtime.plans[index].master.data);
  runtime.subclass->attach(tensors_, runtime.context);
}

void WholeTensorStep::run(Runtime& runtime) {
  if (runtime.scalars.read(0).applying == 0) return;
  runtime.engine->unscale_gradients(grad_of_plan_.data());

  const std::vector<ParameterState> states = runtime.states.read();
  const std::vector<GroupState> groups = runtime.groups.read();
  std::vector<Change> changes;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    OptimizerTensor& tensor = tensors_[index];
    tensor.has_grad = states[index].change != Change::none;
    tensor.t = states[index].updates;
    tensor.hyperparameters = groups[runtime.plans[index].group].current;
    changes.push_back(tensor.has_grad ? Change::master_only : Change::none);
  }

  runtime.broken = fmt::format("optimizer {} threw in the middle of a step", quote(runtime.rule.name));
  runtime.subclass->step(tensors_, runtime.context);
  runtime.broken.clear();
  runtime.rebuild_weights(changes, states);
}

}  // namespace fp8opt::detail
