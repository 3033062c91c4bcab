#include "runtime/state/tensor_norms.h"

#include <algorithm>
#include <map>

#include "fp8opt/detail/optimizer/decide.h"

namespace fp8opt::detail {
namespace {

// Reports and checkpoints have a name beside each, so this keeps them to a few megabytes.
constexpr std::int64_t kMostTensorNorms = std::int64_t{1} << 16;

std::int64_t steps_kept(const Config& config, std::int64_t tensors) {
  if (tensors == 0) return 0;
  return std::min({config.tensor_norm_history, config.history_length,
                   std::max<std::int64_t>(kMostTensorNorms / tensors, 1)});
}

void add_norms(const std::vector<float>& norms, const std::vector<std::string>& names, StepReport& report) {
  for (std::size_t id = 0; id < norms.size(); ++id) {
    if (norms[id] != kNoNorm) report.tensor_norms.emplace_back(names[id], norms[id]);
  }
}

}  // namespace

TensorNorms::TensorNorms(const std::shared_ptr<Device>& device, const Config& config, std::int64_t tensors)
    : device_(device),
      tensors_(config.tensor_norm_history != 0 ? tensors : 0),
      steps_(steps_kept(config, tensors_)),
      ring_(device, std::vector<float>(steps_ * tensors_, kNoNorm), "the history of tensors' norms") {}

void TensorNorms::describe(StepPlan& plan) const {
  plan.tensor_norms = ring_.data();
  plan.tensor_norm_steps = steps_;
  plan.tensor_sum_count = static_cast<std::int32_t>(tensors_);
}

void TensorNorms::add_measured(const TensorSum* sums, const std::vector<std::string>& names,
                               StepReport& report) const {
  std::vector<float> norms(tensors_);
  for (std::int64_t id = 0; id < tensors_; ++id) norms[id] = tensor_norm(sums[id], report.loss_scale);
  add_norms(norms, names, report);
}

void TensorNorms::add_recorded(const std::vector<std::string>& names,
                               std::vector<StepReport>& reports) const {
  std::vector<float> norms(tensors_);
  for (StepReport& report : reports) {
    if (report.step <= reports.back().step - steps_) continue;
    device_->download(norms.data(), ring_.data() + row_of(report.step), norms.size() * sizeof(float));
    add_norms(norms, names, report);
  }
}

void TensorNorms::restore(const std::vector<std::string>& names, const std::vector<StepReport>& reports,
                          std::int64_t last_step) {
  std::map<std::string_view, std::int64_t> ids;
  for (std::int64_t id = 0; id < tensors_; ++id) ids[names[id]] = id;
  std::vector<float> ring(ring_.size(), kNoNorm);
  for (const StepReport& report : reports) {
    if (report.step <= last_step - steps_) continue;
    for (const auto& [name, norm] : report.tensor_norms) {
      const auto id = ids.find(name);
      if (id != ids.end()) ring[row_of(report.step) + id->second] = static_cast<float>(norm);
    }
  }
  ring_.write(ring);
}

}  // namespace fp8opt::detail
