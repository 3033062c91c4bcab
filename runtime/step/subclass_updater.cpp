#include "runtime/step/subclass_updater.h"

#include <algorithm>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kSubclassScratch = "the fp32 tensors of an Optimizer subclass";

class SubclassUpdater : public Updater {
 public:
  SubclassUpdater(const Algorithm& algorithm, Range segment, const EngineSetup& setup,
                  const ParameterTable& table, StepState& state, Engine& engine)
      : algorithm_(algorithm), setup_(setup), state_(state), engine_(engine) {
    const std::vector<GroupState> groups = configured_groups(state.config());
    for (auto index = static_cast<int>(segment.begin); index < segment.end; ++index) {
      const Parameter& parameter = table.trained()[index]->parameter;
      const ParameterPlan& plan = setup.parameters[index];
      if (plan.owned.size() != plan.weight.size()) continue;  // another rank has it
      indices_.push_back(index);
      tensors_.push_back({.name = parameter.name,
                          .shape = parameter.shape,
                          .size = plan.weight.size(),
                          .group = parameter.group,
                          .hyperparameters = groups[plan.group].base});
    }
  }

  std::int64_t scratch_bytes() const override { return code_bytes(DType::f32, std::ssize(scratch_)); }

 protected:
  const ParameterPlan& plan_of(std::size_t tensor) const { return setup_.parameters[indices_[tensor]]; }

  // Once the tensors have their memory. A master that is null there is the plan's own.
  void take_addresses() {
    std::vector<float*> grad_of_plan(setup_.parameters.size());
    std::vector<Part> parts;
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      grad_of_plan[indices_[tensor]] = tensors_[tensor].grad;
      parts.push_back({indices_[tensor], plan_of(tensor).owned, tensors_[tensor].master});
    }
    grad_of_plan_ = Buffer(setup_.device, grad_of_plan, kSubclassScratch);
    parts_ = engine_.make_part_updater(std::move(parts));
  }

  void describe_step(std::size_t tensor, const ParameterState& state, const std::vector<GroupState>& groups) {
    tensors_[tensor].has_grad = state.change == Change::updated;
    tensors_[tensor].t = state.updates;
    tensors_[tensor].hyperparameters = groups[plan_of(tensor).group].current;
  }

  void step(const std::vector<OptimizerTensor>& tensors) {
    state_.changing_state(failure_, [&] { algorithm_.subclass()->step(tensors, setup_.context); });
  }

  const Algorithm& algorithm_;
  EngineSetup setup_;
  StepState& state_;
  Engine& engine_;
  std::string failure_ = fmt::format("optimizer {} threw in the middle of a step", quote(algorithm_.name()));
  std::vector<int> indices_;  // of the tensors' plans
  std::vector<OptimizerTensor> tensors_;
  Buffer<float> scratch_;
  Buffer<float*> grad_of_plan_;
  std::unique_ptr<PartUpdater> parts_;  // one for each tensor
};

// The state is fp32, and the subclass works on it in place.
class AllAtOnce final : public SubclassUpdater {
 public:
  template <class... Arguments>
  explicit AllAtOnce(Arguments&... arguments) : SubclassUpdater(arguments...) {
    std::int64_t total = 0;
    for (const OptimizerTensor& tensor : tensors_) total += in_whole_cache_lines(tensor.size);
    scratch_ = Buffer<float>(setup_.device, total, kSubclassScratch);
    float* next = scratch_.data();
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      OptimizerTensor& tensor = tensors_[index];
      FP8OPT_CHECK(plan_of(index).master.storage() == Storage::f32);  // and so are its slots
      tensor.grad = std::exchange(next, next + in_whole_cache_lines(tensor.size));
      for (std::size_t slot = 0; slot < algorithm_.slots().size(); ++slot)
        tensor.slots.push_back(static_cast<float*>(plan_of(index).slots[slot].data));
    }
    take_addresses();
  }

  void attach() override {
    for (std::size_t index = 0; index < tensors_.size(); ++index)
      tensors_[index].master = static_cast<float*>(plan_of(index).master.data);
    algorithm_.subclass()->attach(tensors_, setup_.context);
  }

  void update(Range parameters) override {
    if (state_.scalars().applying == 0) return;
    engine_.unscale_gradients(parameters, grad_of_plan_.data());
    const std::vector<ParameterState> states = state_.parameters();
    const std::vector<GroupState> groups = state_.groups();
    for (std::size_t index = 0; index < tensors_.size(); ++index)
      describe_step(index, states[indices_[index]], groups);
    step(tensors_);
    parts_->update(Stage::assign, {0, std::ssize(tensors_)});
  }
};

// Each tensor is decoded into the same scratch, and encoded again.
class OneAtATime final : public SubclassUpdater {
 public:
  template <class... Arguments>
  explicit OneAtATime(Arguments&... arguments) : SubclassUpdater(arguments...) {
    std::int64_t stride = 0;
    for (const OptimizerTensor& tensor : tensors_)
      stride = std::max(stride, in_whole_cache_lines(tensor.size));
    const std::size_t slots = algorithm_.slots().size();
    scratch_ = Buffer<float>(setup_.device, (2 + slots) * stride, kSubclassScratch);
    for (OptimizerTensor& tensor : tensors_) {
      tensor.master = scratch_.data();
      tensor.grad = tensor.master + stride;
      for (std::size_t slot = 0; slot < slots; ++slot)
        tensor.slots.push_back(tensor.master + (2 + slot) * stride);
    }
    take_addresses();
  }

  // No tensor is in the scratch between steps, so it has nothing new to tell when a master moves.
  void attach() override {
    if (!std::exchange(is_attached_, true)) algorithm_.subclass()->attach(tensors_, setup_.context);
  }

  void update(Range parameters) override {
    if (state_.scalars().applying == 0) return;
    const std::vector<GroupState> groups = state_.groups();
    std::vector<ParameterState> states(parameters.size());
    setup_.device->download(states.data(), setup_.plan.states + parameters.begin,
                            states.size() * sizeof states[0]);
    for (auto index = std::ranges::lower_bound(indices_, parameters.begin);
         index != indices_.end() && *index < parameters.end; ++index) {
      const std::int64_t tensor = index - indices_.begin();
      describe_step(tensor, states[*index - parameters.begin], groups);
      if (tensors_[tensor].has_grad && tensors_[tensor].size != 0) update_tensor(tensor);
    }
  }

 private:
  void update_tensor(std::int64_t index) {
    const OptimizerTensor& tensor = tensors_[index];
    const ParameterPlan& plan = plan_of(index);
    Device& device = *setup_.device;
    const auto floats = [&](float* values) { return float_ref(values, plan.weight, plan.owned); };
    engine_.unscale_gradients({indices_[index], indices_[index] + 1}, grad_of_plan_.data());
    device.cast(plan.master, floats(tensor.master), plan.owned, {});
    for (std::size_t slot = 0; slot < tensor.slots.size(); ++slot)
      device.cast(plan.slots[slot], floats(tensor.slots[slot]), plan.owned, {});

    only_[0] = tensor;
    step(only_);

    const CastSettings rounding{.stochastic = true,
                                .noise = noise_key(state_.config().seed, plan.noise_id, tensor.t)};
    for (std::size_t slot = 0; slot < tensor.slots.size(); ++slot)
      device.cast(floats(tensor.slots[slot]), plan.slots[slot], plan.owned, rounding);
    parts_->update(Stage::assign, {index, index + 1});
  }

  std::vector<OptimizerTensor> only_{1};  // kept, so that its strings are allocated once
  bool is_attached_ = false;
};

}  // namespace

std::unique_ptr<Updater> make_subclass_updater(const Algorithm& algorithm, Range segment,
                                               const EngineSetup& setup, const ParameterTable& table,
                                               StepState& state, Engine& engine) {
  if (algorithm.reach() == Algorithm::Reach::all)
    return std::make_unique<AllAtOnce>(algorithm, segment, setup, table, state, engine);
  return std::make_unique<OneAtATime>(algorithm, segment, setup, table, state, engine);
}

}  // namespace fp8opt::detail
