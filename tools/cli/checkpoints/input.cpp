#include "tools/cli/checkpoints/input.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace fp8opt::cli {

using detail::fail;
using detail::quote;

Option path_option(std::string& path, const std::string& name) {
  return {name, &path, "A checkpoint, or a run directory, whose newest checkpoint is then read.", true};
}

Option filter_option(std::string& filter) {
  return {"-f,--filter", &filter,
          "Take only the tensors whose name contains this text, or matches it as a pattern with * and ?. "
          "Default: all tensors."};
}

void name_input(const CheckpointReader& reader, Report& report) {
  report.field("checkpoint", reader.path());
  report.field("step", reader.manifest().step());
}

ExitCode flag_nonfinite(const CheckpointReader& reader, Report& report) {
  if (reader.manifest().finite) return ExitCode::fine;
  report.notice(
      "the checkpoint holds values that are not finite; `fp8opt verify` names a run's newest good one");
  return ExitCode::problem;
}

const std::pair<std::string, double>* largest_tensor(const StepReport& step) {
  const auto largest = std::ranges::max_element(step.tensor_norms, {}, [](const auto& each) {
    return std::isnan(each.second) ? HUGE_VAL : each.second;
  });
  return largest == step.tensor_norms.end() ? nullptr : &*largest;
}

ArrayChoice choose_array(const Manifest& manifest, const std::string& label, const std::string& role) {
  const auto tensor = std::ranges::find_if(manifest.tensors, [&](const TensorRecord& candidate) {
    return detail::label_of(candidate.key()) == label || std::ranges::count(candidate.aliases, label) != 0;
  });
  if (tensor == manifest.tensors.end())
    fail("there is no tensor {}; `fp8opt inspect` lists them", quote(label));
  const std::vector<std::string> roles = manifest.roles(*tensor);
  const auto found = std::ranges::find(roles, role);
  if (found == roles.end()) fail("{} has no {}, only {}", quote(label), quote(role), fmt::join(roles, ", "));
  return {&*tensor, static_cast<std::size_t>(found - roles.begin())};
}

}  // namespace fp8opt::cli
