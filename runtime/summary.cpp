// What the optimizer says about itself.
#include <map>

#include "base/text.h"
#include "optimizer/state_layout.h"
#include "runtime/runtime.h"
#include "tensor/cpu/processor.h"

namespace fp8opt::detail {
namespace {

std::string describe_backend(const Context& context) {
  if (context.backend == Backend::cuda) return fmt::format("CUDA device {}", context.device);
  const Processor processor(context);
  return fmt::format("CPU ({}, {} thread{})", name_of(processor.instruction_set()), processor.threads(),
                     processor.threads() == 1 ? "" : "s");
}

std::string describe_weights(const ParameterTable& table) {
  std::map<std::string, std::int64_t> elements;
  for (const Entry& entry : table.entries()) {
    elements[entry.plan < 0 ? "frozen" : std::string(name_of(entry.weight.dtype))] += entry.weight.size();
  }
  std::string text = fmt::format("{} tensors", table.entries().size());
  for (const auto& [kind, count] : elements) text += fmt::format(", {} {}", count, kind);
  return text;
}

std::string describe_scaler(const StepScalars& scalars) {
  const LossScaleConfig& config = scalars.settings.loss_scale;
  if (scalars.scaler.override_scale != 0) return "overridden";
  if (!config.dynamic) return "static";
  return fmt::format("dynamic: window {}, hysteresis {}, floor {}", config.window, config.hysteresis,
                     config.min);
}

std::string describe_clipping(const StepSettings& settings) {
  if (settings.tensor_clipping > 0)
    return fmt::format("each tensor at {} times its mean norm", settings.tensor_clipping);
  return settings.gradient_clipping > 0 ? fmt::format("at norm {}", settings.gradient_clipping) : "off";
}

}  // namespace

std::string Runtime::describe_state() const {
  std::int64_t elements = 0;
  for (const ParameterPlan& plan : store.plans()) elements += plan.weight.size();
  const auto bytes = static_cast<double>(store.bytes());
  return fmt::format("{} with {} state: {} for {} parameters, {:.2f} bytes each, on {}",
                     printable(algorithm.name()), name_of(algorithm.state(state.config().state)),
                     bytes_text(bytes), elements, elements == 0 ? 0 : bytes / static_cast<double>(elements),
                     describe_backend(ranks.context()));
}

std::string Runtime::summary() {
  const StepScalars scalars = stepper.read_scalars();
  std::string text = describe_state() + "\n";
  const auto line = [&](std::string_view key, const std::string& value) {
    text += fmt::format("  {:<11} {}\n", key, value);
  };
  line("weights", describe_weights(table));
  const std::vector<GroupState> groups = state.groups();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const Hyperparameters& group = groups[index].base;
    line("group", fmt::format("{}: lr {}, weight decay {}",
                              index == 0 ? "default" : quote(state.config().groups[index - 1].name), group.lr,
                              group.weight_decay));
  }
  line("loss scale", fmt::format("{} ({})", scalars.loss_scale, describe_scaler(scalars)));
  line("clipping", describe_clipping(scalars.settings));
  const Config& config = state.config();
  if (config.gradients == GradientMode::released) line("gradients", "released");
  if (config.gradients == GradientMode::held) {
    line("gradients", fmt::format("held in {}: {}", name_of(config.held_dtype),
                                  bytes_text(static_cast<double>(stepper.gradient_bytes()))));
  }
  if (store.offloaded_bytes() != 0) {
    line("offloaded",
         bytes_text(static_cast<double>(store.offloaded_bytes())) + " of the state, to pinned host memory");
  }
  line("steps", fmt::format("{} applied, {} skipped", scalars.counts.applied, scalars.counts.skipped));
  const PhaseTimes times = stepper.times();
  line("seconds", fmt::format("reduce {:.3f}, measure {:.3f}, update {:.3f}, gather {:.3f}", times.reduce,
                              times.measure, times.update, times.gather));
  return text;
}

}  // namespace fp8opt::detail
