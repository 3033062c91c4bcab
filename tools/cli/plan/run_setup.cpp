#include "tools/cli/plan/run_setup.h"

#include "base/text.h"
#include "runtime/config/names.h"

namespace fp8opt::cli {
namespace {

constexpr const char* kPlanWithoutFile = R"({"gradient_clipping": 0, "zero_optimization": {"stage": 1}})";

RunSetup read_settings(const RunOptions& options) {
  RunSetup setup{{}, options.ranks, options.model_parallel};
  ConfigOptions settings = options.settings;
  settings.data_parallel_size = static_cast<int>(setup.copies());
  if (options.config_path.empty()) {
    setup.config = ResolvedConfig::from_json(kPlanWithoutFile, settings).config;
    return setup;
  }
  try {
    ResolvedConfig resolved = ResolvedConfig::from_json(options.config_text, settings);
    setup.config = std::move(resolved.config);
    setup.notices = std::move(resolved.notices);
  } catch (const ConfigError& error) {
    detail::fail<ConfigError>("{}: {}", detail::printable(options.config_path), error.what());
  }
  return setup;
}

}  // namespace

RunSetup RunOptions::resolve() const {
  RunSetup setup = read_settings(*this);
  Config& config = setup.config;
  if (const std::optional<OptimizerType> type = detail::kOptimizerNames.find(optimizer)) {
    config.optimizer.type = *type;
    config.optimizer.momentum = *type == OptimizerType::sgd ? 0.9 : 0;  // so that SGD counts its slot
    config.optimizer.nesterov = false;
  }
  if (config.gradients == GradientMode::released && setup.shards_state()) {
    detail::fail<ConfigError>(
        "gradients cannot be released while ZeRO stage {} shards the state; give --gradients held or "
        "--zero-stage 0",
        config.zero_stage);
  }
  return setup;
}

}  // namespace fp8opt::cli
