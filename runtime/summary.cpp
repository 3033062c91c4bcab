// What the optimizer says about itself.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "optimizer/state_layout.h"
#include "runtime/resume/name_list.h"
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

// With a star for each number that stands between dots, so that all layers have one name.
std::string without_numbers(const std::string& name) {
  std::vector<std::string_view> words;
  for (std::string_view rest = name;; rest.remove_prefix(rest.find('.') + 1)) {
    const std::string_view word = rest.substr(0, rest.find('.'));
    const bool is_number = !word.empty() && word.find_first_not_of("0123456789") == word.npos;
    words.push_back(is_number ? "*" : word);
    if (word.size() == rest.size()) return fmt::to_string(fmt::join(words, "."));
  }
}

void add_once(std::vector<std::string>& list, std::string text) {
  if (std::ranges::find(list, text) == list.end()) list.push_back(std::move(text));
}

std::string group_text(const Config& config, std::size_t group) {
  return group == 0 ? "default" : quote(config.groups[group - 1].name);
}

}  // namespace

std::vector<std::string> Runtime::describe_members() const {
  if (algorithms.by_segment().size() == 1) return {};
  std::vector<std::set<std::string>> names(algorithms.group_count());
  std::vector<std::int64_t> counts(names.size());
  for (const Entry* entry : table.trained()) {
    names[entry->group].insert(without_numbers(entry->parameter.name));
    ++counts[entry->group];
  }
  std::vector<std::string> lines;
  for (int group = 0; group < algorithms.group_count(); ++group) {
    if (counts[group] == 0) continue;
    lines.push_back(fmt::format("{} takes {} tensor{} in group {}: {}",
                                printable(algorithms.of(group).name()), counts[group],
                                counts[group] == 1 ? "" : "s", group_text(state.config(), group),
                                name_list({names[group].begin(), names[group].end()})));
  }
  return lines;
}

std::string Runtime::describe_state() const {
  std::int64_t elements = 0;
  for (const ParameterPlan& plan : store.plans()) elements += plan.weight.size();
  const auto bytes = static_cast<double>(store.bytes());
  std::set<int> groups;
  for (const Entry* entry : table.trained()) groups.insert(entry->group);
  if (groups.empty()) groups.insert(0);
  std::vector<std::string> optimizers;
  std::vector<std::string> states;
  for (const int group : groups) {
    add_once(optimizers, printable(algorithms.of(group).name()));
    add_once(states, std::string(name_of(algorithms.state_of(group))));
  }
  return fmt::format("{} with {} state: {} for {} parameters, {:.2f} bytes each, on {}",
                     fmt::join(optimizers, " and "), fmt::join(states, " and "), bytes_text(bytes), elements,
                     elements == 0 ? 0 : bytes / static_cast<double>(elements),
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
    line("group", fmt::format("{}: lr {}, weight decay {}", group_text(state.config(), index), group.lr,
                              group.weight_decay));
  }
  for (const std::string& members : describe_members()) line("optimizer", members);
  line("loss scale", fmt::format("{} ({})", scalars.loss_scale, describe_scaler(scalars)));
  line("clipping", describe_clipping(scalars.settings));
  const Config& config = state.config();
  if (config.spike_threshold != 0)
    line("spikes", fmt::format("skipped above {} times the recent norms", config.spike_threshold));
  if (config.weight_average != 0)
    line("average", fmt::format("of the weights, with decay {}", config.weight_average));
  if (config.gradients == GradientMode::released) line("gradients", "released");
  if (config.gradients == GradientMode::held) {
    line("gradients", fmt::format("held in {}: {}", name_of(config.held_dtype),
                                  bytes_text(static_cast<double>(stepper.gradient_bytes()))));
  }
  if (stepper.scratch_bytes() != 0) line("scratch", bytes_text(static_cast<double>(stepper.scratch_bytes())));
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
